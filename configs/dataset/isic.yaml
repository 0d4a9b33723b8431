name: isic
classes: {1: lesion}
