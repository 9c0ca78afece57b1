"""Linen modules for [B, T, H, W, C] clips and [B, T, D] features, and their specifications."""

from vidjax.models.backbones.c3d import C3D
from vidjax.models.backbones.common import Features
from vidjax.models.backbones.i3d import I3D
from vidjax.models.backbones.inception import InceptionV3
from vidjax.models.backbones.registry import BACKBONES, STEMS, make_backbone
from vidjax.models.backbones.resnet2d import ImageResNet
from vidjax.models.backbones.resnet3d import ResNet3D
from vidjax.models.backbones.swin import VideoSwin
from vidjax.models.layers.conv import Conv3D
from vidjax.models.layers.norm import BatchNorm, LayerNorm
from vidjax.models.spec import MODALITIES, FeatureSpec, HeadSpec, InputSpec, ModelSpec
from vidjax.models.video_network import Head, VideoNetwork
from vidjax.models.youtube8m.network import FeatureNetwork

__all__ = [
    "BACKBONES",
    "C3D",
    "I3D",
    "MODALITIES",
    "STEMS",
    "BatchNorm",
    "Conv3D",
    "FeatureNetwork",
    "FeatureSpec",
    "Features",
    "Head",
    "HeadSpec",
    "ImageResNet",
    "InceptionV3",
    "InputSpec",
    "LayerNorm",
    "ModelSpec",
    "ResNet3D",
    "VideoNetwork",
    "VideoSwin",
    "make_backbone",
]
