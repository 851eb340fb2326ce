"""The fixed table of what a stream may name without trust, and which module serves each name.

It holds only text, so that listing and checking an archive import none of its libraries. A kind's
name and arguments are format: add to this table, but never change or remove an entry.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from archiver import kinds


class KindInfo(NamedTuple):
    module: str
    """The codec module, under `archiver.codecs` unless it is named in full."""
    type_name: str = ""
    """What an outline calls the result, unless the view has a "type", or a class is given."""
    view: bool = False
    """Whether the first argument is a persistent id."""
    inner: int | None = None
    """The argument whose dtype and shape an outline shows."""
    cls: int | None = None
    """The argument that is the result's class."""


_GRAPHLAB = "archiver.foreign.graphlab"
_GRAPHLAB_READER = "archiver.pickling.formats.graphlab"
_TABLES = "archiver.tables"
_KEPT_FILES = "archiver.foreign.kept_files"
_TRAINING = "archiver.training"

KINDS: dict[str, KindInfo] = {
    "bytes": KindInfo("python.binary", "bytes", view=True),
    "bytearray": KindInfo("python.binary", "bytearray", view=True),
    "files": KindInfo("folders.folder", "archiver.Folder", view=True),
    "folder": KindInfo("python.folders", view=True, cls=1),
    "main_class": KindInfo("python.stdlib", "type"),
    "method": KindInfo("python.stdlib", "method"),
    "named_tuple": KindInfo("python.stdlib", cls=0),
    "path": KindInfo("python.stdlib", "pathlib.Path"),
    "zoneinfo": KindInfo("python.stdlib", "zoneinfo.ZoneInfo"),
    "numpy_array": KindInfo("numpy.arrays", "numpy.ndarray", view=True),
    "numpy_objects": KindInfo("numpy.arrays", "numpy.ndarray", view=True),
    "numpy_unfilled": KindInfo("numpy.arrays", "numpy.ndarray", view=True),
    "numpy_fill": KindInfo("numpy.arrays"),
    "numpy_subclass": KindInfo("numpy.subclasses", cls=0, inner=1),
    "numpy_masked": KindInfo("numpy.subclasses", cls=0, inner=1),
    "numpy_masked_constant": KindInfo("numpy.subclasses", "numpy.ma.masked"),
    "numpy_attributes": KindInfo("numpy.subclasses"),
    "numpy_blank": KindInfo("numpy.plain_pickles", cls=0),
    "numpy_dtype": KindInfo("numpy.dtypes", "numpy.dtype"),
    "numpy_scalar": KindInfo("numpy.dtypes", "numpy.generic"),
    "numpy_bit_generator": KindInfo("numpy.random", "numpy.random.BitGenerator"),
    "numpy_generator": KindInfo("numpy.random", "numpy.random.Generator"),
    "numpy_random_state": KindInfo("numpy.random", "numpy.random.RandomState"),
    "numpy_seed_sequence": KindInfo("numpy.random", "numpy.random.SeedSequence"),
    "torch_tensor": KindInfo("torch.tensors", "torch.Tensor", view=True),
    "torch_boxes": KindInfo("torch.boxes", "torch.Tensor", view=True),
    "torch_empty": KindInfo("torch.tensors", "torch.Tensor", view=True),
    "torch_parameter": KindInfo("torch.tensors", "torch.nn.Parameter", inner=0),
    "torch_subclass": KindInfo("torch.tensors", cls=0, inner=1),
    "torch_attributes": KindInfo("torch.tensors"),
    "torch_storage": KindInfo("torch.tensors", "torch.Storage", inner=0),
    "torch_sparse": KindInfo("torch.layouts", "torch.Tensor", view=True),
    "torch_quantized": KindInfo("torch.layouts", "torch.Tensor", view=True),
    "torch_nested": KindInfo("torch.layouts", "torch.Tensor", view=True),
    "torch_mkldnn": KindInfo("torch.layouts", "torch.Tensor", inner=0),
    "torch_constant": KindInfo("torch.values", "torch constant"),
    "torch_generator": KindInfo("torch.values", "torch.Generator"),
    "jax_array": KindInfo("jax.loading", "jax.Array", view=True),
    "jax_device": KindInfo("jax.loading", "jax.Device"),
    "arrow_table": KindInfo("arrow.tables", "pyarrow.Table", view=True),
    "arrow_batch": KindInfo("arrow.tables", "pyarrow.RecordBatch", view=True),
    "arrow_array": KindInfo("arrow.tables", "pyarrow.Array", view=True),
    "arrow_chunked": KindInfo("arrow.tables", "pyarrow.ChunkedArray", view=True),
    "arrow_buffer": KindInfo("arrow.values", "pyarrow.Buffer"),
    "arrow_extension": KindInfo("arrow.values", cls=0),
    "arrow_field": KindInfo("arrow.values", "pyarrow.Field"),
    "arrow_pandas_type": KindInfo("arrow.values", "pyarrow.DataType"),
    "arrow_scalar": KindInfo("arrow.values", "pyarrow.Scalar"),
    "arrow_schema": KindInfo("arrow.values", "pyarrow.Schema"),
    "arrow_type": KindInfo("arrow.values", "pyarrow.DataType"),
    "pandas_frame": KindInfo("pandas.building", "pandas.DataFrame", view=True),
    "pandas_series": KindInfo("pandas.building", "pandas.Series", view=True),
    "pandas_index": KindInfo("pandas.building", "pandas.Index", view=True),
    "pandas_array": KindInfo("pandas.building", "pandas array", view=True),
    "pandas_range": KindInfo("pandas.building", "pandas.RangeIndex"),
    "pandas_state": KindInfo("pandas.building"),
    "pandas_dtype": KindInfo("pandas.values", "pandas dtype"),
    "pandas_interval": KindInfo("pandas.values", "pandas.Interval"),
    "pandas_na": KindInfo("pandas.values", "pandas.NA"),
    "pandas_nat": KindInfo("pandas.values", "pandas.NaT"),
    "pandas_offset": KindInfo("pandas.values", "pandas.DateOffset"),
    "pandas_period": KindInfo("pandas.values", "pandas.Period"),
    "pandas_timedelta": KindInfo("pandas.values", "pandas.Timedelta"),
    "pandas_timestamp": KindInfo("pandas.values", "pandas.Timestamp"),
    "polars_frame": KindInfo("polars.frames", "polars.DataFrame", view=True),
    "polars_series": KindInfo("polars.frames", "polars.Series", view=True),
    "polars_lazy": KindInfo("polars.lazy", "polars.LazyFrame", view=True),
    "polars_dtype": KindInfo("polars.dtypes", "polars.DataType"),
    "polars_schema": KindInfo("polars.dtypes", "polars.Schema"),
    "scipy_sparse": KindInfo("scipy", "scipy.sparse", view=True),
    "scipy_attributes": KindInfo("scipy"),
    "training_batch": KindInfo(f"{_TRAINING}.codec", f"{_TRAINING}.Batch"),
    "training_jagged": KindInfo(f"{_TRAINING}.codec", "JaggedTensor", inner=0),
    "training_keyed": KindInfo(f"{_TRAINING}.codec", "KeyedTensor", inner=2),
    "training_keyed_jagged": KindInfo(f"{_TRAINING}.codec", "KeyedJaggedTensor", inner=2),
    "training_reserves": KindInfo(f"{_TRAINING}.codec", "Reserves"),
    "dateutil_weekday": KindInfo("python.zones", "dateutil.relativedelta.weekday"),
    "dateutil_zone": KindInfo("python.zones", "datetime.tzinfo"),
    "pytz_offset": KindInfo("python.zones", "datetime.tzinfo"),
    "pytz_zone": KindInfo("python.zones", "datetime.tzinfo"),
    "table": KindInfo(f"{_TABLES}.archive.codec", f"{_TABLES}.Table", view=True),
    "dask_array": KindInfo("dask.loading", "dask.array.Array", view=True),
    "dask_frame": KindInfo("dask.frames", "dask.dataframe.DataFrame", view=True),
    "dask_scalar": KindInfo("dask.frames", "dask.dataframe.Scalar", view=True),
    "dask_bag": KindInfo("dask.bags", "dask.bag.Bag", view=True),
    "datasets_dataset": KindInfo("huggingface.datasets", "datasets.Dataset", view=True),
    "datasets_column": KindInfo("huggingface.datasets", "datasets.Column", inner=0),
    "datasets_feature": KindInfo("huggingface.features", "datasets feature"),
    "datasets_features": KindInfo("huggingface.features", "datasets.Features"),
    "datasets_split": KindInfo("huggingface.features", "datasets.NamedSplit"),
    "xarray_array": KindInfo("xarray.datasets", "xarray.DataArray", inner=0),
    "xarray_dataset": KindInfo("xarray.datasets", "xarray.Dataset"),
    "xarray_node": KindInfo("xarray.datasets", "xarray.DataTree"),
    "xarray_state": KindInfo("xarray.datasets"),
    "xarray_tree": KindInfo("xarray.datasets", "xarray.DataTree"),
    "xarray_variable": KindInfo("xarray.variables", "xarray.Variable", inner=0),
    "xarray_labels": KindInfo("xarray.variables", "xarray.IndexVariable", inner=0),
    "xarray_index": KindInfo("xarray.variables", "xarray.indexes.PandasIndex"),
    "xarray_multi_index": KindInfo("xarray.variables", "xarray.indexes.PandasMultiIndex"),
    "xarray_range": KindInfo("xarray.variables", "xarray range"),
    "xarray_range_index": KindInfo("xarray.variables", "xarray.indexes.RangeIndex"),
    "zarr_codec": KindInfo("zarr", "zarr codec"),
    "zarr_numcodec": KindInfo("zarr", "numcodecs codec"),
    "graphlab_graph": KindInfo(f"{_GRAPHLAB_READER}.codec", f"{_GRAPHLAB}.Graph"),
    "graphlab_image": KindInfo(f"{_GRAPHLAB_READER}.codec", f"{_GRAPHLAB}.Image"),
    "graphlab_model": KindInfo(f"{_GRAPHLAB_READER}.codec", f"{_GRAPHLAB}.SavedModel"),
    "graphlab_table": KindInfo(f"{_GRAPHLAB_READER}.codec", "pandas.DataFrame", view=True),
}

STORE_KINDS: dict[str, str] = {
    "bytes": "python.binary",
    "bytearray": "python.binary",
    "blocks": "dask.loading",
    "files": "folders.folder",
    "folder": "python.folders",
    "frame": "frames.reading",
    "numpy": "numpy.arrays",
    "numpy-objects": "numpy.arrays",
    "table": f"{_TABLES}.archive.codec",
    "torch": "torch.memory",
    "torch-boxes": "torch.boxes",
}

FRAME_READERS: dict[str, str] = {
    "arrow": "arrow.tables",
    "dask": "dask.reading",
    "pandas": "pandas.joining",
    "polars": "polars.frames",
}
"""By the "library" of a frame store's view."""

ROW_READERS: dict[str, str] = {"table": f"{_TABLES}.archive.scanning"}
"""By the kind of a store that has rows, and is no frame."""

REDUCER_MODULES: dict[str, tuple[str, ...]] = {
    _TABLES: (f"{_TABLES}.archive.codec",),
    "archiver": ("folders.folder",),
    "archiver.codecs.arrow.streams": ("arrow.streams",),
    "archiver.codecs.numpy.unloaded": ("numpy.unloaded",),
    _KEPT_FILES: (_KEPT_FILES,),
    _GRAPHLAB: (f"{_GRAPHLAB_READER}.codec",),
    f"{_GRAPHLAB_READER}.streaming": (f"{_GRAPHLAB_READER}.streaming",),
    "archiver.codecs.xarray.datasets": ("xarray.datasets",),
    "archiver.codecs.torch.shards": ("torch.shards",),
    "dask.array.core": ("dask.saving",),
    "dask.array._array_expr._collection": ("dask.saving",),
    "dask.bag.core": ("dask.bags",),
    "dask.dataframe.dask_expr._collection": ("dask.frames",),
    "datasets": ("huggingface.datasets", "huggingface.features"),
    "numcodecs.abc": ("zarr",),
    "zarr.abc.codec": ("zarr",),
    "xarray": ("xarray.variables", "xarray.datasets"),
    **{_TRAINING + name: (f"{_TRAINING}.codec",) for name in ("", ".keyed", ".reserves")},
    "builtins": ("python.stdlib",),
    "pathlib": ("python.stdlib",),
    "zoneinfo": ("python.stdlib",),
    "numpy": ("numpy.arrays", "numpy.dtypes", "numpy.random"),
    "jax": ("jax.saving",),
    "jaxlib._jax": ("jax.saving",),
    "dateutil": ("python.zones",),
    "pytz": ("python.zones",),
    "pandas": ("pandas.saving", "pandas.values"),
    "polars": ("polars.frames", "polars.dtypes", "polars.lazy"),
    "scipy": ("scipy",),
    "pyarrow": ("arrow.tables", "arrow.values", "arrow.streams", "arrow.datasets"),
    "torch": ("torch.tensors", "torch.values"),
}
"""By the module or else the top-level package of an object's class, or of one of its bases."""

NUMPY_SCALARS = """
    bool bool_ byte bytes_ cdouble clongdouble complex64 complex128 datetime64 double float16
    float32 float64 int8 int16 int32 int64 intc long longdouble longlong object_ record short str_
    timedelta64 ubyte uint8 uint16 uint32 uint64 uintc ulong ulonglong ushort void
"""
NUMPY_BIT_GENERATORS = {
    "MT19937": "_mt19937",
    "PCG64": "_pcg64",
    "PCG64DXSM": "_pcg64",
    "Philox": "_philox",
    "SFC64": "_sfc64",
}
ML_DTYPES = """
    bcomplex32 bfloat16 complex32 float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e3m4 float8_e4m3
    float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu
    float8_e8m0fnu int1 int2 int4 uint1 uint2 uint4
"""
POLARS_DTYPES = """
    Array Binary Boolean Categorical Date Datetime Decimal Duration Enum Extension Float16 Float32
    Float64 Int8 Int16 Int32 Int64 Int128 List Map Null Object String Struct Time UInt8 UInt16
    UInt32 UInt64 UInt128 Unknown
"""
TORCH_DTYPES = """
    bfloat16 bool complex32 complex64 complex128 float16 float32 float64 int8 int16 int32 int64
    uint8 uint16 uint32 uint64 qint8 qint32 quint8 quint4x2 quint2x4 float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 bits8 bits16 bits1x8 bits2x4 bits4x2
    int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7
"""
TORCH_QSCHEMES = """
    per_tensor_affine per_tensor_symmetric per_channel_affine per_channel_symmetric
    per_channel_affine_float_qparams
"""
TORCH_STORAGES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "QInt32Storage": "qint32",
    "QInt8Storage": "qint8",
    "QUInt8Storage": "quint8",
    "ShortStorage": "int16",
    "UntypedStorage": "uint8",
}
_PATHS = "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath"

_OTHER_NAMES: dict[str, dict[str, str]] = {
    "python.stdlib": {
        "argparse": "Namespace",
        "array": "array _array_reconstructor",
        "builtins": """bool bytearray bytes complex dict Ellipsis float frozenset int list
            NotImplemented object range set slice str tuple type""",
        "_codecs": "encode",
        "_ctypes": "_unpickle",
        "collections": """ChainMap Counter OrderedDict UserDict UserList UserString defaultdict
            deque""",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "pathlib": _PATHS,
        "pathlib._local": _PATHS,
        "random": "Random",
        "types": "SimpleNamespace",
        "uuid": "UUID",
        "zoneinfo": "ZoneInfo",
    },
    "numpy.chararrays": {"numpy": "chararray", "numpy.char": "chararray"},
    "numpy.plain_pickles": {
        "numpy": f"dtype ndarray matrix recarray memmap {NUMPY_SCALARS}",
        "numpy.rec": "recarray",
        "numpy.ma": "MaskedArray",
        "numpy.ma.core": "MaskedArray MaskedConstant _mareconstruct",
        "numpy.core.multiarray": "_reconstruct scalar",
        "numpy.core.numeric": "_frombuffer",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy._core.numeric": "_frombuffer",
        "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    },
    "numpy.random": {
        "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
        "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
        "numpy.random._mt19937": "MT19937",
        "numpy.random._pcg64": "PCG64 PCG64DXSM",
        "numpy.random._philox": "Philox",
        "numpy.random._sfc64": "SFC64",
    },
    "numpy.ml_types": {"ml_dtypes": ML_DTYPES},
    "huggingface.datasets": {"datasets.dataset_dict": "DatasetDict"},
    "polars.dtypes": {"polars.datatypes.classes": POLARS_DTYPES},
    "torch.values": {
        "torch": f"Size Tensor device {TORCH_DTYPES} {TORCH_QSCHEMES}",
        "torch.nn.parameter": "Parameter",
        "torch.serialization": "_get_layout",
        "torch.torch_version": "TorchVersion",
    },
    "torch.plain_pickles": {
        "torch.storage": "_load_from_bytes",
        "torch._tensor": "_rebuild_from_type_v2",
        "torch._utils": """_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter
            _rebuild_parameter_with_state _rebuild_sparse_tensor _rebuild_qtensor
            _rebuild_meta_tensor_no_storage""",
    },
}

ALLOWED: dict[str, str] = {
    **{kinds.PREFIX + name: info.module for name, info in KINDS.items()},
    **{
        f"{owner}.{name}": module
        for module, owners in _OTHER_NAMES.items()
        for owner, names in owners.items()
        for name in names.split()
    },
}
"""Every name that loads with no trust, and the codec module that has its rule."""


MOVED = {
    f"numpy.{name}"
    for name in ["bool", "bool_", "long", "ulong", "chararray", "char.chararray", "rec.recarray"]
}
"""Classes that only some versions of their library have under that name."""


def torch_itemsize(dtype: str) -> int:
    """Return the bytes in one item of a torch dtype, which its name tells."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def kind_info(name: str | None) -> KindInfo | None:
    """Return the entry for a dotted name from a stream, if that name is one of our kinds."""
    if name is None or not name.startswith(kinds.PREFIX):
        return None
    return KINDS.get(name[len(kinds.PREFIX) :])
