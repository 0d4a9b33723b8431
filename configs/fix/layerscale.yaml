name: layerscale
initial_gain: 1e-4
