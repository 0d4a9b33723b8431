# Your own images/ and masks/, or nnU-Net's raw layout.
name: folder
classes: null  # such as {1: liver, 5: tumour}; null takes dataset.json, or the masks' values
patient_pattern: null  # a regular expression for the patient; null takes the subdirectory
