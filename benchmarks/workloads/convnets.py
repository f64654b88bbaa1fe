"""Whole convolutional models from timm, transformers and diffusers, with random weights."""

from benchmarks.workload import Workload, workload
from benchmarks.workloads.models import image_model, modeling, prepared

convnet = workload("convnet", imports=("timm",))


@convnet
def regnet_infer(on):
    return image_model(on, "regnety_032", 128, {}, train=False)


@convnet
def convnext_train(on):
    return image_model(on, "convnext_tiny", 128, {"dims": (16,) * 4}, depths=(1, 1, 3, 1))


@convnet
def mobilenetv3_infer(on):
    return image_model(on, "mobilenetv3_large_100", 256, {}, train=False)


@convnet
def resnet50_infer(on):
    return image_model(on, "resnet50", 128, {"layers": (1, 1, 1, 1)}, train=False)


@convnet
def resnext50_infer(on):
    return image_model(on, "resnext50_32x4d", 64, {"layers": (1, 1, 1, 1)}, train=False)


@convnet
def vgg16_infer(on):
    return image_model(on, "vgg16", 64, {"mlp_ratio": 1 / 64}, train=False)


@workload("convnet", imports=modeling("wav2vec2"))
def wav2vec2_infer(on):
    """Clips of ten seconds, through all of its convolutions and two of its transformer layers."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    small = {"conv_dim": (16,) * 7, "hidden_size": 96, "intermediate_size": 128}
    config = Wav2Vec2Config(num_hidden_layers=2, **on.choose({}, small=small))
    model = prepared(on, Wav2Vec2Model(config), train=False)
    return Workload(lambda clips: model(clips)[0], (on.randn(*on.size((16, 160000), small=(2, 2000))),))


@workload("convnet", imports=("diffusers.models.autoencoders.vae",))
def image_decoder_infer(on):
    """Stable Diffusion's, from latents to images of 512 by 512."""
    from diffusers.models.autoencoders.vae import Decoder

    widths = on.choose((128, 256, 512, 512), small=(32, 32))
    model = prepared(on, Decoder(4, 3, ("UpDecoderBlock2D",) * len(widths), widths), train=False)
    return Workload(lambda latents: model(latents), (on.randn(*on.size((4, 4, 64, 64), small=(1, 4, 8, 8))),))
