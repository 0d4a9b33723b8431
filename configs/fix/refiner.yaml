name: refiner
expansion: 3
