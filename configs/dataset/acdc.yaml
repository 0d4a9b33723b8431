name: acdc
spacing_mm: ${by_scale:1.25,2.0,4.0}
official_test: false  # true tests on the download's 50 testing patients
