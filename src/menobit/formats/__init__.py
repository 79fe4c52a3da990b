"""Number formats as data: codebooks, scales, bit packing, byte layouts and exact sizes."""

from menobit.formats.catalog import FORMATS as FORMATS
from menobit.formats.codebook import Codebook as Codebook
from menobit.formats.format import ALL as ALL
from menobit.formats.format import Format as Format
from menobit.formats.format import StorageBreakdown as StorageBreakdown
from menobit.formats.input_transform import InputTransform as InputTransform
from menobit.formats.names import parse_format as parse_format
from menobit.formats.quantized import QuantizedMatrix as QuantizedMatrix
from menobit.formats.quantized_tensor import QuantizedTensor as QuantizedTensor
