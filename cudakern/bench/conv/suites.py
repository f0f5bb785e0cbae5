"""The suites of convolutions, norms and pools. In each, the ratio is the peer's time over ours."""

from functools import partial

from cudakern.bench import bandwidth
from cudakern.bench.figures import SPEED, mean, summary
from cudakern.bench.parsing import cases
from cudakern.bench.suite import Suite

_convs = partial(cases, prefix="conv:")
_norms = partial(cases, prefix="bn:")
_pools = partial(cases, prefix="pool:")

_BY_GRADIENT = summary(
    geometric_mean_dgrad=mean(where="dgrad"), geometric_mean_wgrad=mean(where="wgrad"), **SPEED
)

# Seven layers of ResNet-50, one of Stable Diffusion's U-Net and one of its decoder.
_DENSE = """
    128x56x56,64,3 128x56x56,64/256,1 128x28x28,128,3 128x56x56,128,3,s2 128x14x14,256,3
    128x7x7,512,3 128x14x14,1024/256,1 2x64x64,640,3 1x256x256,256,3
"""
# ResNet's, MobileNet's, ConvNeXt's and ViT's first layers.
_STEMS = """
    128x224x224,3/64,7,s2 128x224x224,3/32,3,s2 128x224x224,3/96,4,s4 128x224x224,3/768,16,s16
    128x224x224,3/64,7,s2,wgrad
"""
_DEPTHWISE = "128x56x56,96,7,dw 128x14x14,384,7,dw 128x56x56,144,3,dw"
# MobileNetV2's, two of EfficientNet's, and a Conformer's.
_MORE_DEPTHWISE = """
    128x112x112,96,3,s2,dw 128x112x112,96,3,s2,dw,dgrad 128x28x28,240,5,dw 128x14x14,672,5,s2,dw
    32x1000,512,31,dw
"""
# One input channel a group: Mamba's, a Conformer's, SSIM's blur and another 11x11, two dilated
# layers of DeepLab, and the stems of a ResNet for grey images and of wav2vec 2.0.
_FILTERS = """
    8x2048,1536,4,p3,dw 32x1000,512,31,dw 8x256x256,3,11,p0,dw,nchw 32x56x56,96,11,dw
    32x56x56,144,3,d2,dw 8x65x65,512,3,d12,dw 32x224x224,1/64,7,s2,nchw 8x80000,1/512,10,s5
"""
_MAMBA_VIEW = "2x2048,4096,4,p3,dw,nlc"
_NNU_NET = "2x128x128x128,32,3 2x64x64x64,64,3 2x32x32x32,128,3"
# Whisper large's second layer, and one in HiFi-GAN's second stage.
_AUDIO = "8x3000,1280,3,s2 8x32768,128,7,d3"
_RESNEXT = """
    128x56x56,128,3 128x56x56,256,3,s2 128x28x28,256,3 128x28x28,512,3,s2 128x14x14,512,3
    128x14x14,1024,3,s2 128x7x7,1024,3
"""
# ResNeXt-101 32x8d's and 64x4d's, RegNetX 3.2GF's, RegNetY 800MF's and 4GF's, and SE-ResNeXt's.
_MORE_GROUPED = """
    64x56x56,256,3,g32 64x28x28,1024,3,s2,g32 64x14x14,1024,3,g32 64x7x7,2048,3,g32
    48x28x28,512,3,g64,fp16 96x14x14,432,3,g9 192x28x28,144,3,g9 192x14x14,320,3,g20,fp16
    96x56x56,192,3,s2,g3 32x40x40,512,3,g32
"""
# ResNet-101's, DenseNet's, MobileNetV2's, a feature pyramid's, YOLO's and Stable Diffusion's.
_NCHW_POINTWISE = """
    64x56x56,256/64,1 64x28x28,128/512,1 64x14x14,256/1024,1 64x7x7,2048/512,1 48x28x28,384/128,1
    96x112x112,16/96,1,fp16 2x200x304,256,1,bias 16x40x40,768/384,1,fp16 2x64x64,960/320,1,bias,fp16
    32x56x56,64/256,1,tf32
"""
# And ResNet's, VGG's, a U-Net's, YOLO's, Stable Diffusion's, ResNeXt's and MobileNet's others.
_NCHW_OTHERS = """
    64x56x56,64,3 64x28x28,256,3,s2 64x14x14,256,3 64x7x7,512,3 64x56x56,256/512,1,s2
    16x112x112,128,3,bias 4x256x256,128/64,3,fp16 16x80x80,128/256,3,s2,fp16 2x64x64,320,3,bias,fp16
    32x28x28,128,3,tf32 64x28x28,256,3,g32 96x56x56,144,3,dw 64x224x224,3/64,7,s2
"""
_NCHW_TRAINED = """
    64x56x56,256/64,1 64x28x28,128/512,1 64x14x14,256/1024,1 64x56x56,64,3 64x28x28,256,3,s2
    64x7x7,512,3 2x64x64,320,3,fp16 32x28x28,128,3,tf32
"""
# A U-Net's decoder on images of 256 x 256, and then a layer of pix2pix's.
_DECODERS = """
    16x16x16,1024/512,2,s2 16x32x32,512/256,2,s2 16x64x64,256/128,2,s2 16x128x128,128/64,2,s2
    16x32x32,512/128,4,s2,p1
"""
# No shipped table may hold these, and the cost model is not fitted to them.
_UNSEEN = " ".join(
    [
        "96x28x28,32/192,1 96x14x14,576/96,1,fp16 96x14x14,576,3,dw,fp16",  # MobileNetV2
        "48x28x28,256,7,dw 48x28x28,256/512,2,s2 48x384x384,3/128,4,s4",  # ConvNeXt-B
        "2x96x96,320,3,fp16 2x16x16,2560/1280,3,fp16 1x512x512,128,3,fp16",  # Stable Diffusion
        "16x640x640,3/48,6,s2,p2,fp16 16x160x160,96/192,3,s2,fp16 16x40x40,192,3,fp16",  # YOLOv5m
        "1x56x56,64,3 4x7x7,512,3",  # ResNet-50 at small batches
        "8x65x65,512,3,d4 32x17x17,160,1x7",  # DeepLabV3 and Inception v3
        "24x28x28,128,3,tf32 24x38x38,512,3,nchw",  # ResNet-50 in TF32, and SSD's VGG
        "16x80x80,96,3,fp16,dgrad 4x32x32,1280/640,3,wgrad",
        "4x15999,512,3,s2,p0 2x40x56x40,96,3,fp16",  # wav2vec 2.0, and a 3-D U-Net
    ]
)
# ResNet-50's tensors, each with what follows its norm there.
_NORMS = """
    128x112x112,64,relu 128x56x56,64,relu 128x56x56,256,residual,relu 128x28x28,512
    128x14x14,1024,residual,relu 128x7x7,512,relu
"""
# 6 to 13 MB, from ResNets, EfficientNet and YOLO.
_SMALL_NORMS = """
    64x14x14,256,relu 32x28x28,192,relu 48x7x7,2048,residual,relu 16x56x56,64,relu,nchw
    8x40x40,512,fp16 16x28x28,128,relu,fp32,nchw
"""
_NCHW_NORMS = "128x56x56,256,residual,relu,nchw 128x14x14,256,relu,nchw"

SUITES = {
    "conv": Suite("dense layers against cuDNN, device time", _convs(_DENSE)),
    "conv-backward": Suite(
        "their data and weight gradients against cuDNN, device time",
        _convs(_DENSE, ",dgrad ,wgrad"),
        summarise=_BY_GRADIENT,
    ),
    "conv-stem": Suite(
        "stems and patch embeddings against cuDNN, device time",
        _convs(_STEMS),
        summarise=summary(stem_ratio=lambda rows: rows[0]["ratio"], **SPEED),
    ),
    "conv-depthwise": Suite("depthwise layers against cuDNN, device time", _convs(_DEPTHWISE)),
    "conv-depthwise-more": Suite(
        "their gradients, and strided, 5x5 and 1-D ones, against PyTorch, device time",
        _convs(_DEPTHWISE, ",dgrad ,wgrad") + _convs(_MORE_DEPTHWISE),
    ),
    "conv-filters": Suite(
        "other filters with one input channel a group, and their gradients, against PyTorch, "
        "device time",
        _convs(_FILTERS, " ,dgrad ,wgrad ,fp32 ,fp32,dgrad ,fp32,wgrad")
        + _convs(_MAMBA_VIEW, " ,wgrad ,fp32 ,fp32,wgrad"),
        summarise=_BY_GRADIENT,
    ),
    "conv-bias-relu": Suite(
        "dense layers with a bias and ReLU against eager PyTorch, device time",
        _convs(_DENSE, ",bias,relu"),
        summarise=summary(**SPEED, geometric_mean_against_cudnn_fused=mean("cudnn_fused_ratio")),
    ),
    "conv-batch-norm": Suite(
        "dense layers with a training batch norm and ReLU against eager PyTorch, device time",
        _convs(_DENSE, ",bn,relu"),
    ),
    "conv-3d": Suite("nnU-Net's layers against cuDNN, device time", _convs(_NNU_NET)),
    "conv-1d": Suite("audio layers, as [N, C, L], against cuDNN, device time", _convs(_AUDIO)),
    "conv-grouped": Suite(
        "ResNeXt-50 32x4d's grouped layers against cuDNN, device time", _convs(_RESNEXT, ",g32")
    ),
    "conv-grouped-more": Suite(
        "other grouped layers and their gradients against cuDNN, device time",
        _convs(_MORE_GROUPED, " ,dgrad ,wgrad"),
        summarise=_BY_GRADIENT,
    ),
    "conv-nchw": Suite(
        "layers in PyTorch's default layout against cuDNN, device time",
        _convs(f"{_NCHW_POINTWISE} {_NCHW_OTHERS}", ",nchw"),
        summarise=summary(geometric_mean_1x1=mean(where=r",1,(?!s2)"), **SPEED),
    ),
    "conv-nchw-backward": Suite(
        "their gradients against cuDNN, device time",
        _convs(_NCHW_TRAINED, ",nchw,dgrad ,nchw,wgrad"),
        summarise=_BY_GRADIENT,
    ),
    "conv-transposed": Suite(
        "decoders' transposed layers against cuDNN, device time",
        _convs(_DECODERS, ",transposed"),
        summarise=summary(geometric_mean_u_net=lambda rows: mean()(rows[:4]), **SPEED),
    ),
    "conv-unseen": Suite(
        "layers that no shipped table holds against cuDNN, device time", _convs(_UNSEEN)
    ),
    "batch-norm": bandwidth.suite(
        "ResNet-50's norms against a copy's bandwidth and eager PyTorch, device time",
        _norms(_NORMS, " ,train ,backward ,train,backward")
        + _norms(_NCHW_NORMS, " ,train ,train,backward"),
    ),
    "batch-norm-small": bandwidth.suite(
        "norms of 6 to 13 MB against a copy's bandwidth and eager PyTorch, device time",
        _norms(_SMALL_NORMS, " ,train ,backward ,train,backward"),
    ),
    "max-pool": bandwidth.suite(
        "ResNet-50's pool against a copy's bandwidth and eager PyTorch, device time",
        _pools("128x112x112,64,3,s2,p1 128x112x112,64,3,s2,p1,nchw", " ,train ,backward"),
    ),
}

DEMO = {
    "conv": _convs("32x28x28,128,3,bias,relu 32x224x224,3/64,7,s2,bn,relu 32x56x56,96,7,dw,fp16"),
    "batch_norm": _norms("32x56x56,256,train,residual,relu"),
    "max_pool": _pools("32x112x112,64,3,s2,p1"),
}
DEMO_ON_CPU = [
    *_convs("2x12x12,16/32,3,bias,relu 4x17x17,3/16,7,s2,bn,relu 2x10x10,24,3,dw,wgrad"),
    *_norms("4x8x8,16,train,residual,relu"),
    *_pools("2x16x16,16,3,s2,p1"),
]
