"""Writing DICOM files of one row of pixels."""

import numpy as np
import pydicom
from pydicom import uid


def dicom_of(values, interpretation="MONOCHROME2", bits=12, **tags):
    """A tag's value may be a pair of its VR and its value."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dtype = "i2" if min(values) < 0 else "u1" if bits == 8 else "u2"
    dataset.set_pixel_data(np.array([values], dtype), interpretation, bits)
    return _with(dataset, tags)


def write_dicom(name, values, *settings, **tags):
    dicom_of(values, *settings, **tags).save_as(name, enforce_file_format=True)
    return name


def write_big_endian(name, dataset):
    if dataset.BitsAllocated == 16:
        dataset.PixelData = np.frombuffer(dataset.PixelData, "u2").byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    pydicom.dcmwrite(name, dataset, enforce_file_format=True)
    return name


def item(**tags):
    return [_with(pydicom.Dataset(), tags)]


def _with(dataset, tags):
    for name, value in tags.items():
        if isinstance(value, tuple):
            dataset.add_new(name, *value)
        else:
            setattr(dataset, name, value)
    return dataset
