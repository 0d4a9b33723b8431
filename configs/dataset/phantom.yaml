# Generated heart-like volumes in ACDC's layout.
defaults:
  - acdc

name: phantom
root: ${output_root}/phantom/${dataset.patients}patients_seed${dataset.split_seed}
patients: 20
