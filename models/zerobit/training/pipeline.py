"""The training pipeline: model selection, calibration, the final fit and hashing."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zerobit.classifier.mixture import assign_pseudo_labels
from zerobit.common.arrays import as_features
from zerobit.common.devices import get_device_setting, is_accelerator_requested, resolve_device, use_device
from zerobit.common.progress import ProgressCallback, StageProgressCallback, ignore_progress
from zerobit.data.dataset import Dataset
from zerobit.data.digests import compute_dataset_digest
from zerobit.errors import InvalidInput
from zerobit.hashing.adapted import fit_adapted_codec
from zerobit.hashing.alignment import align_rerank_projection
from zerobit.hashing.trainer import HASH_NAMES, HASH_SAMPLE, HashTrainer
from zerobit.methods import METHOD_CANDIDATES, METHOD_REGISTRY
from zerobit.methods.base import FitContext, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit.model.fingerprint import compute_fingerprint
from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import make_network
from zerobit.model.provenance import Provenance
from zerobit.model.sketches import FeatureSketches, hash_texts
from zerobit.model.space import EmbeddingSpace
from zerobit.training.adaptation_tuning import tune_adaptation_rate
from zerobit.training.builtin_classes import attach_builtin_classes, reorder_classes, sort_classes_by_name
from zerobit.training.calibration import fit_calibration, fit_single_modality_biases
from zerobit.training.expected_metrics import estimate_expected_metrics
from zerobit.training.few_shot import select_description_weight
from zerobit.training.finetuning import train_finetuned_model
from zerobit.training.hash_validation import tune_rerank_projection
from zerobit.training.labeled_classifier import attach_classifier
from zerobit.training.model_selection import resolve_candidate_methods, select_best_method, select_scaling
from zerobit.training.multi_label import MULTI_LABEL_SETTINGS, attach_multi_label_classes
from zerobit.training.unsupervised import compute_max_adaptation_rate, finalize_unsupervised_model
from zerobit.training.validation import make_folds

MAX_FINGERPRINT_ROWS = 2000  # rows sampled for the feature fingerprint; bounds time, and is not tuned


def train(
    dataset: Dataset,
    method: str = "auto",
    bits: int = 64,
    seed: int = 0,
    unlabelled: ArrayLike | None = None,
    device: str | None = None,
    hash: str = "learned",
    settings: MethodSettings | None = None,
    progress: StageProgressCallback | None = None,
    *,
    finetune: bool = False,
    rejected: ArrayLike | None = None,
) -> Model:
    """Train a model on a dataset's training rows, with whatever labels, attributes and text embeddings it has.

    Hyperparameters and calibration are selected by holding out seen classes in turn. Test rows and the descriptions of
    unseen classes do not affect the fit.

    Args:
        dataset: `(rows, dims)` features, with optional labels and class descriptions. Training with attributes needs
            labelled rows of at least 3 classes. Training without labels needs at least 6 distinct rows. A
            `multi_label` dataset gives a multi-label model.
        method: `"gaussian"`, `"eszsl"`, `"vsar"`, `"vpb"`, `"vcb"`, `"srs"` or `"brs"`. `"auto"` chooses between the
            first two by validation. The last four train with torch.
            Only `"auto"` also fits the classifier to the labels.
        bits: The code length, a multiple of 8 from 16 to 512.
        seed: The random seed, from 0 to 2**63 - 1. The same seed gives the same model on the same machine with the
            same thread count.
        unlabelled: `(rows, dims)` features of the collection to be indexed, at least 20 rows. They affect only the
            codes and the quantized embeddings, and need `hash="learned"`.
        device: The device of the torch methods and the learned hash, as for `use_device`. The default is that
            setting, or else ZEROBIT_DEVICE.
        hash: `"learned"`, `"itq"`, `"lsh"` or `"sign"`. `"sign"` needs an embedding that is `bits` wide.
        settings: Hyperparameters of `method` to fix, by name; validation selects the others. Not allowed with `"auto"`.
        progress: Called with a stage's name and its completed fraction, from 0 to 1.
        finetune: Whether to fine-tune the text backbone first, on the dataset's `texts`, labels and class names. It
            takes minutes on a CPU, and is kept only if held-out labels favour it. The model then has its own features:
            get them from `embed_texts`.
        rejected: For `finetune`: bool `(rows, classes)`, true for the classes that an unlabelled row is not. A row that
            rejects all of them is of no class.

    Returns:
        An immutable model. Its `expected` holds the validation estimates of accuracy on new classes.

    Raises:
        InvalidInput: An argument is invalid, or the dataset has too little data to train on.
    """
    fixed_settings = _validate_options(method, bits, seed, hash, settings or {})
    if finetune and unlabelled is not None:
        raise InvalidInput(
            "Fine-tuning changes the features, so omit the 'unlabelled' option. "
            "Add those texts as rows without a label."
        )
    if rejected is not None and not finetune:
        raise InvalidInput("Only fine-tuning uses the 'rejected' option.")
    if dataset.multi_label:
        _validate_multi_label_options(dataset, method, finetune)
        fixed_settings = MULTI_LABEL_SETTINGS
    with use_device(device):
        if is_accelerator_requested():
            resolve_device()  # an unavailable device fails before validation starts
        fit_model = partial(
            _fit_model, method=method, bits=bits, seed=seed, unlabelled=unlabelled, fixed_settings=fixed_settings
        )
        if dataset.multi_label:  # the methods need one class for each row, so they are fitted to clusters
            model = fit_model(replace(dataset, multi_label=False, label_matrix=None), hash=hash, progress=progress)
            report_progress = partial(progress, "Fitting the classifier") if progress else ignore_progress
            model = _record_training_rows(attach_multi_label_classes(model, dataset, seed, report_progress), dataset)
            report_progress(1.0)
        elif not finetune:
            return fit_model(dataset, hash=hash, progress=progress)
        else:
            model = train_finetuned_model(
                dataset,
                partial(fit_model, hash=hash, progress=progress),
                partial(fit_model, hash="lsh", progress=None),
                rejected,
                seed,
                progress or (lambda stage, fraction: None),
            )
        return _round_trip_model(
            replace(model, provenance=replace(model.provenance, dataset_digest=compute_dataset_digest(dataset)))
        )


def _fit_model(
    dataset: Dataset,
    method: str,
    bits: int,
    seed: int,
    unlabelled: ArrayLike | None,
    hash: str,
    fixed_settings: dict[str, Any],
    progress: StageProgressCallback | None,
) -> Model:
    provenance = Provenance(compute_dataset_digest(dataset), settings=fixed_settings, device=get_device_setting())
    dims = dataset.features.shape[1]
    original_class_names = dataset.class_names
    dataset = sort_classes_by_name(dataset)
    context = FitContext(seed)
    rng = np.random.default_rng(seed)
    if unlabelled is not None:
        if hash != "learned":
            raise InvalidInput(f"Only the learned hash can be fitted to unlabelled features, got hash {hash!r}.")
        unlabelled = _sample_unlabeled_features(unlabelled, dims, context.make_rng())

    def start_stage(stage: str) -> ProgressCallback:
        if not progress:
            return ignore_progress
        progress(stage, 0.0)
        return lambda fraction: progress(stage, fraction)

    scaling_name, inputs = select_scaling(dataset, seed)
    is_unsupervised = inputs.supervision == "collection"
    method_names, training_set = resolve_candidate_methods(method, inputs)
    folds = make_folds(training_set, max(METHOD_REGISTRY[name].fold_count for name in method_names), rng)
    best = select_best_method(
        method_names, fixed_settings, folds, context, start_stage, tune_settings=not is_unsupervised
    )

    report_progress = start_stage("Calibrating")
    projection_settings, fold_codecs, decoded_folds = tune_rerank_projection(best.fitted_folds, hash, bits, rng)
    description_weight = select_description_weight(best.fitted_folds)
    calibration = fit_calibration(best.fitted_folds, description_weight)
    code_calibration = fit_calibration(decoded_folds, description_weight)
    report_progress(1.0)

    report_progress = start_stage(f"Fitting {best.method}")
    fit_space = METHOD_REGISTRY[best.method].fit
    space = fit_space(training_set, best.settings, replace(context, report_progress=report_progress))
    space = replace(space, single_modality_biases=fit_single_modality_biases(best.fitted_folds))
    report_progress(1.0)

    report_progress = start_stage("Fitting the hash")
    hash_trainer = HashTrainer(space, training_set, rng)
    if unlabelled is None:
        codec = hash_trainer.fit_codec(hash, bits, projection_settings, report_progress)
    else:
        rerank_projection = hash_trainer.scatter.build_rerank_projection(**projection_settings)
        codec = fit_adapted_codec(rerank_projection, space.feature_projection(unlabelled), bits, rng, report_progress)
    report_progress(1.0)

    fingerprint_set = training_set.unlabeled_clusters or training_set
    fingerprint_sample = fingerprint_set.sample_rows(MAX_FINGERPRINT_ROWS, context.make_rng())
    model = Model(
        method=method,
        settings={
            **({"chosen": best.method} if len(METHOD_CANDIDATES[method]) > 1 else {}),
            "scaling": scaling_name,
            **best.settings,
            "hash": hash if unlabelled is None else "adapted",
            **projection_settings,
            "seed": int(seed),
        },
        bits=int(bits),
        dims=dims,
        source=dataset.source,
        feature_names=dataset.feature_names,
        fingerprint=compute_fingerprint(replace(fingerprint_sample, scaling=make_network()).read_features()),
        expected=estimate_expected_metrics(best.fitted_folds, decoded_folds, calibration),
        class_names=dataset.class_names,
        class_attributes=dataset.attributes,
        seen=dataset.seen,
        attribute_schema=inputs.attribute_schema,
        **_finalize_space_and_codec(space, codec, training_set),
        calibration=calibration,
        code_calibration=code_calibration,
        description_weight=description_weight,
        provenance=provenance,
    )
    if is_unsupervised:
        model = finalize_unsupervised_model(model, training_set)
    adaptation_rate = 1.0  # with cluster prototypes, adaptation selects its own rate for each collection
    if model.space.cluster_prototypes is None:
        adaptation_rate = min(
            tune_adaptation_rate(model, best.fitted_folds, fold_codecs),
            compute_max_adaptation_rate(model, training_set),
        )
    classless_model = replace(model, trust=adaptation_rate)

    def refit_model(labeled_rows: np.ndarray) -> Model:
        fold_model = classless_model
        if not is_unsupervised:
            subset = training_set.select_rows(np.flatnonzero(np.isin(training_set.row_indices, labeled_rows)))
            fold_space = fit_space(subset, best.settings, context)
            fold_codec = HashTrainer(fold_space, subset, rng).fit_codec("lsh", bits, projection_settings, None)
            fold_model = replace(fold_model, **_finalize_space_and_codec(fold_space, fold_codec, subset))
        return attach_builtin_classes(fold_model, dataset, inputs, labeled_rows)

    model = attach_builtin_classes(classless_model, dataset, inputs, dataset.get_labeled_rows("train"))
    if method == "auto":
        report_progress = start_stage("Fitting the classifier")
        model = attach_classifier(model, dataset, refit_model, seed, report_progress)
        report_progress(1.0)
    if model.backbone_weights is not None:  # the backbone may have been tuned on the held-out rows and classes
        model = replace(model, expected={})
    return _round_trip_model(reorder_classes(_record_training_rows(model, dataset), original_class_names))


def _record_training_rows(model: Model, dataset: Dataset) -> Model:
    """Return `model` with the sketches and text hashes of the labelled training rows, which an audit leaves out."""
    if len(labeled_rows := dataset.get_labeled_rows("train")):
        sketches = FeatureSketches.from_reference(dataset.features, np.union1d(labeled_rows, dataset.unlabeled_rows))
        model = replace(model, training_sketches=sketches.replace_rows(dataset.features, labeled_rows))
        if dataset.texts:
            model = replace(
                model, training_text_hashes=np.unique(hash_texts(dataset.texts[row] for row in labeled_rows))
            )
    return model


def _finalize_space_and_codec(space: EmbeddingSpace, codec: HashCodec, training_set: TrainingSet) -> dict[str, Any]:
    """Return a model's `space`, which includes the feature scaling, and its `codec`, aligned with the prototypes."""
    prototypes = space.seen_prototypes
    if space.cluster_prototypes is not None:
        prototypes = np.r_[prototypes, space.cluster_prototypes]
    feature_projection = make_network(*training_set.scaling.steps, *space.feature_projection.steps)
    return {
        "space": replace(space, feature_projection=feature_projection),
        "codec": align_rerank_projection(codec, prototypes),
    }


def refit_hash(model: Model, features: ArrayLike, seed: int = 0, classes: Classes | None = None) -> Model:
    """Fit a trained model's hash to the unlabelled collection that it will index, to improve retrieval on it.

    Args:
        model: The trained model. It is not modified.
        features: `(rows, dims)` features of the collection, at least 20 rows. A numpy array is sampled down to
            16,000 rows.
        seed: The random seed.
        classes: Classes that were adapted to the collection, as `zerobit.collection.adapt` returns them. Items that
            they assign to the same class get closer codes.

    Returns:
        A model with the same embeddings, and new codes, quantized embeddings and digest. Codes from the two models
        cannot be compared.

    Raises:
        InvalidInput: `features` has too few rows, the wrong number of columns or non-finite values.
    """
    rng = np.random.default_rng(seed)
    embeddings = model.embed(_sample_unlabeled_features(features, model.dims, rng))
    pseudo_labels = None
    prototypes = model.space.reference_prototypes
    if classes is not None and classes.adapted_fraction.any():
        pseudo_labels = assign_pseudo_labels(model, classes, embeddings)
        prototypes = np.r_[prototypes, classes.prototypes[(classes.adapted_fraction > 0) & ~classes.seen]]
    classes = model.builtin_classes() if classes is None else classes
    for index in np.flatnonzero(classes.has_components):
        prototypes = np.r_[prototypes, classes.prototypes[index] + classes.components[index][:, :-1]]
    codec = fit_adapted_codec(
        model.codec.rerank_projection, embeddings, model.bits, rng, ignore_progress, pseudo_labels
    )
    if model.multi_label:  # its quantized embeddings omit nothing
        codec = replace(codec, rerank_projection=model.codec.rerank_projection)
    codec = align_rerank_projection(codec, prototypes)
    return _round_trip_model(replace(model, codec=codec, policy=None, settings={**model.settings, "hash": "adapted"}))


def _round_trip_model(model: Model) -> Model:
    """Serialize and reload `model`, so that it is read-only and shares no memory with the caller's arrays."""
    return Model.from_bytes(model.to_bytes())


def _validate_options(method: str, bits: int, seed: int, hash_name: str, settings: MethodSettings) -> dict[str, Any]:
    """Raise `InvalidInput` for an invalid argument of `train`. Return `settings` with parsed values."""
    if method not in METHOD_CANDIDATES:
        raise InvalidInput(f"There is no method {method!r}. Choose from {', '.join(METHOD_CANDIDATES)}.")
    if hash_name not in HASH_NAMES:
        raise InvalidInput(f"There is no hash {hash_name!r}. Choose from {', '.join(HASH_NAMES)}.")
    if not isinstance(bits, int | np.integer) or bits not in range(16, 513, 8):
        raise InvalidInput(f"Expected bits to be a multiple of 8 from 16 to 512, got {bits}.")
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise InvalidInput(f"Expected seed to be an integer from 0 to 2**63 - 1, got {seed}.")
    if settings and len(METHOD_CANDIDATES[method]) > 1:
        raise InvalidInput(f"{method} chooses its own settings. To set {', '.join(settings)}, name a method.")
    search_space = METHOD_REGISTRY[METHOD_CANDIDATES[method][0]].search_space
    for name in settings.keys() - search_space.keys():
        raise InvalidInput(f"{method} has no setting {name!r}. Its settings are {', '.join(search_space)}.")
    return {name: search_space[name].parse_value(name, value) for name, value in settings.items()}


def _validate_multi_label_options(dataset: Dataset, method: str, finetune: bool) -> None:
    if finetune or method != "auto":
        raise InvalidInput("Multi-label training has one method and cannot fine-tune. Omit 'method' and 'finetune'.")
    if len(dataset.attribute_names) not in (0, dataset.features.shape[1]):  # the latter are text embeddings
        raise InvalidInput("Multi-label training cannot use class attributes. Describe the classes by texts alone.")


def _sample_unlabeled_features(features: ArrayLike, dims: int, rng: np.random.Generator) -> np.ndarray:
    """Validate `(rows, dims)` `features`. An array is sampled first, so that a memory map is not read in full."""
    if isinstance(features, np.ndarray) and features.ndim == 2 and len(features) > HASH_SAMPLE.max_rows:
        features = features[np.sort(rng.choice(len(features), HASH_SAMPLE.max_rows, replace=False))]
    sample = as_features(features, dims, name="unlabelled features")
    if len(sample) < HASH_SAMPLE.min_unlabeled_rows:
        raise InvalidInput(
            f"Fitting a hash needs at least {HASH_SAMPLE.min_unlabeled_rows} unlabelled rows, got {len(sample)}."
        )
    return sample
