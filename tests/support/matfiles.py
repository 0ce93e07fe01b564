"""Writes MATLAB files in the version 5 or version 7.3 (HDF5) format."""

import h5py
import numpy as np
import scipy.io


def save_mat(path, variables, version):
    """Save `variables`, with lists of strings as cell arrays and 1-D arrays as column vectors."""
    if version == "5":
        cells = {name: np.array(value, dtype=object) for name, value in variables.items() if isinstance(value, list)}
        scipy.io.savemat(path, variables | cells, oned_as="column")
        return
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, list):
                char_arrays = [np.frombuffer(text.encode("utf-16-le"), "<u2")[:, None] for text in value]
                references = [
                    file.create_dataset(f"#refs#/{name}{index}", data=char_array).ref
                    for index, char_array in enumerate(char_arrays)
                ]
                file.create_dataset(name, data=[references], dtype=h5py.ref_dtype)
            else:
                file[name] = value.reshape(len(value), -1).T
    with path.open("r+b") as file:  # the MATLAB header goes in the HDF5 user block
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
