name: ich
classes: {1: haemorrhage}
window: [40, 120]  # the brain window of CT-ICH's JPEG images
