"""A DICOM file's stored pixels, decoded by pydicom with imagecodecs as its plugin.

pydicom's own plugins for compressed pixels are under the GPL or are further packages.
"""

from functools import cache
from typing import Any

from pydicom import pixels, uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

DECODER_DEPENDENCIES = dict.fromkeys(
    (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes), ("imagecodecs",)
)


def is_available(syntax: str) -> bool:
    """Tell pydicom whether this plugin decodes a transfer syntax."""
    return syntax in DECODER_DEPENDENCIES


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    """Return one frame's samples as stored. pydicom converts their colours and signs."""
    import imagecodecs

    if runner.transfer_syntax in uid.JPEGTransferSyntaxes:
        unconverted: Any = {"colorspace": "RGB", "outcolorspace": "RGB"} if runner.samples_per_pixel == 3 else {}
        values = imagecodecs.jpeg_decode(stream, **unconverted)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(stream)
    else:
        values = imagecodecs.jpeg2k_decode(stream)
    runner.set_option("planar_configuration", 0)
    return values.astype(runner.pixel_dtype).tobytes()


@cache
def decoder_for(syntax: uid.UID) -> Decoder:
    """Return a decoder, leaving pydicom's own as they are for the rest of the user's program."""
    if not is_available(syntax):
        return pixels.get_decoder(syntax)
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder
