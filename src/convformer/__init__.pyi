from ._version import __version__ as __version__
from .acceleration.apply import AccelerationOptions as AccelerationOptions
from .acceleration.apply import apply_acceleration as apply_acceleration
from .errors import InputError as InputError
from .inference.predictor import load as load
from .models.fixes.convformer import ConvFormer as ConvFormer
from .models.fixes.convformer import ConvFormerBlock as ConvFormerBlock
from .registry import register as register
