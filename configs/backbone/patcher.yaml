name: patcher
window: ${by_scale:32,16,8}  # in pixels, a multiple of 8
dims: ${by_scale:[64,128,320,512],[16,32,64,128],[8,16,16,32]}
depths: ${by_scale:[3,4,6,3],[1,1,2,1],[1,1,1,1]}
heads: ${by_scale:[1,2,5,8],[1,2,4,4],[1,1,2,2]}
reductions: [2, 2, 2, 1]
decoder_width: ${by_scale:256,32,16}
drop_path: 0.1
dropout: 0.1
quick_start: ${by_scale:false,true,true}  # a start that learns within a short run
gate_limit: ${by_scale:null,1.0,1.0}  # on the gate's logits; 1 gives every stage a weight of at least 11%
