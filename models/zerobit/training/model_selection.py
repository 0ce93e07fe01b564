"""Selects the feature scaling, the method and the method's hyperparameters by class-wise validation."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from zerobit.common.progress import ProgressCallback, ignore_progress
from zerobit.data.dataset import Dataset
from zerobit.errors import InvalidInput
from zerobit.methods import METHOD_CANDIDATES, METHOD_REGISTRY
from zerobit.methods.base import FitContext, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import make_network
from zerobit.model.space import EmbeddingSpace
from zerobit.training import validation
from zerobit.training.inputs import TrainingInputs, prepare_training_inputs
from zerobit.training.scaling import DIRECTION_SCALING, fit_candidate_scalings
from zerobit.training.validation import FittedFold, ValidationFold


@dataclass(frozen=True)
class ModelSelectionConfig:
    """Margins, as fractions of accuracy, that guard against validation noise, and sample sizes. All are heuristics."""

    setting_margin_scale: float = 0.2  # divided by the held-out class count: the gain required to move a setting
    method_margin: float = 0.01  # plus twice the setting margin: the gain required to replace the first method
    baseline_accuracy_tolerance: float = 0.005  # how far zero-shot accuracy may fall below the untrained baseline
    scaling_margin: float = 0.02  # the gain required to replace the preferred scaling
    max_scaling_rows: int = 6_000  # bounds the time to validate a scaling
    scaling_repeat_count: int = 2  # repeats of five-fold validation per scaling


MODEL_SELECTION = ModelSelectionConfig()


@dataclass(frozen=True)
class TunedMethod:
    """A method with its selected settings, and the folds that were fitted with them."""

    method: str
    settings: MethodSettings
    validation_score: float
    fitted_folds: list[FittedFold]


def select_scaling(dataset: Dataset, seed: int) -> tuple[str, TrainingInputs]:
    """Return the name of the scaling under which the default method validates best, and the inputs with it."""
    rows = np.union1d(dataset.get_labeled_rows("train"), dataset.unlabeled_rows)
    if "backbone" in dataset.source or not len(rows):  # a backbone's features are meant to be compared by cosine
        scalings = {DIRECTION_SCALING: make_network()}
    else:
        scalings = fit_candidate_scalings(dataset.features, rows)
    preferred_name = next(iter(scalings))
    default_name = DIRECTION_SCALING if dataset.words is not None or DIRECTION_SCALING in scalings else preferred_name
    default_inputs = prepare_training_inputs(dataset, seed, scalings.get(default_name))
    if default_inputs.training_set.text_stats:
        return default_name, default_inputs
    # Clusters cannot compare scalings: they always favour the scaling that they were computed under.
    names = [preferred_name] if default_inputs.supervision == "collection" else list(scalings)
    inputs_by_name = {
        name: default_inputs if name == default_name else prepare_training_inputs(dataset, seed, scalings[name])
        for name in names
    }

    def compute_score(name: str) -> float:
        score = _validate_scaling(inputs_by_name[name].training_set, seed)
        return score + MODEL_SELECTION.scaling_margin * (name == preferred_name)

    best_name = max(names, key=compute_score) if len(names) > 1 else preferred_name
    return best_name, inputs_by_name[best_name]


def _validate_scaling(training_set: TrainingSet, seed: int) -> float:
    """Return the mean of the seen accuracy and the harmonic mean, for the default method with default settings."""
    rng = np.random.default_rng(seed)
    sample = training_set.sample_rows(MODEL_SELECTION.max_scaling_rows, rng)
    folds = [
        fold for _ in range(MODEL_SELECTION.scaling_repeat_count) for fold in validation.make_folds(sample, 5, rng)
    ]
    result = _tune_method(METHOD_CANDIDATES["auto"][0], {}, folds, FitContext(seed), False, ignore_progress)
    curves = [fitted.seen_unseen_curve for fitted in result.fitted_folds]
    # Zero-shot accuracy among a few held-out classes is too noisy to select by. The seen classes have many more rows.
    seen_accuracy = float(np.mean([seen_accuracies[0] for _, seen_accuracies, _ in curves]))
    return (seen_accuracy + validation.find_best_seen_penalty(curves)[1]) / 2


def resolve_candidate_methods(method_name: str, inputs: TrainingInputs) -> tuple[Sequence[str], TrainingSet]:
    """Return the methods to validate for `method_name`, and the training set in the form that they accept."""
    training_set = inputs.training_set
    candidates = METHOD_CANDIDATES[method_name]
    if training_set.text_stats is None and training_set.has_descriptions:
        return candidates, training_set
    if compatible_methods := [name for name in candidates if METHOD_REGISTRY[name].supports_any_supervision]:
        return compatible_methods, training_set
    if not training_set.has_descriptions:
        raise InvalidInput(
            f"{method_name} needs labelled classes with attributes or text descriptions. Use the default method."
        )
    # The other methods accept only attributes, so text embeddings serve as attributes if there are none.
    attributes = training_set.attributes
    if not attributes.shape[1] and training_set.text_embeddings is not None:
        attributes = training_set.text_embeddings
    return candidates, replace(training_set, attributes=attributes, text_embeddings=None, text_stats=None)


def _compute_setting_margin(folds: Sequence[ValidationFold]) -> float:
    """Return the required improvement over a default. Fewer held-out classes give a noisier score and need more."""
    return MODEL_SELECTION.setting_margin_scale / np.any([~fold.seen for fold in folds], axis=0).sum()


def select_best_method(
    method_names: Sequence[str],
    fixed_settings: MethodSettings,
    folds: list[ValidationFold],
    context: FitContext,
    start_stage: Callable[[str], ProgressCallback],
    tune_settings: bool,
) -> TunedMethod:
    """Tune each method on `folds`. A later method replaces the best so far only if it scores higher by a margin."""
    best, *alternatives = (
        _tune_method(name, fixed_settings, folds, context, tune_settings, start_stage(f"Validating {name}"))
        for name in method_names
    )
    for alternative in alternatives:
        required_score = best.validation_score + MODEL_SELECTION.method_margin + 2 * _compute_setting_margin(folds)
        if alternative.validation_score > required_score:
            best = alternative
    return best


def _tune_method(
    method_name: str,
    fixed_settings: MethodSettings,
    folds: list[ValidationFold],
    context: FitContext,
    tune_settings: bool,
    report_progress: ProgressCallback,
) -> TunedMethod:
    """Select the settings that are not in `fixed_settings` by coordinate search, or else keep their defaults."""
    method = METHOD_REGISTRY[method_name]
    search_space = method.adjust_search_space(method.search_space, folds[0].full_set)
    if not tune_settings:
        fixed_settings = {name: parameter.default for name, parameter in search_space.items()} | dict(fixed_settings)
    tunable = {
        name: parameter for name, parameter in search_space.items() if parameter.grid and name not in fixed_settings
    }
    fit_counter = itertools.count()
    estimated_fit_count = len(folds) * (1 + 2 * len(tunable))
    cached_fits: list[tuple[MethodSettings, list[EmbeddingSpace]]] = []

    def fit_space(fold: ValidationFold, settings: MethodSettings) -> EmbeddingSpace:
        completed_count = next(fit_counter)

        def report_fit_progress(fraction: float) -> None:
            report_progress(min((completed_count + fraction) / estimated_fit_count, 0.99))

        return method.fit(fold.training_set, settings, replace(context, report_progress=report_fit_progress))

    def fit_folds(settings: MethodSettings) -> list[FittedFold]:
        spaces = next((spaces for cached_settings, spaces in cached_fits if cached_settings == settings), None)
        if spaces is None:
            report_progress(min(len(cached_fits) * len(folds) / estimated_fit_count, 0.99))
            spaces = [fit_space(fold, settings) for fold in folds]
            cached_fits.append((settings, spaces))
        return list(map(FittedFold.from_space, folds, spaces, strict=True))

    def compute_score(settings: MethodSettings) -> float:
        return validation.compute_validation_score(fit_folds(settings))

    def compute_accuracy(settings: MethodSettings) -> float:
        return validation.compute_zero_shot_accuracy(fit_folds(settings))

    settings = validation.run_coordinate_search(
        search_space, fixed_settings, compute_score, _compute_setting_margin(folds)
    )
    for name, parameter in tunable.items():
        if parameter.has_baseline_endpoint:
            # Raise the setting until zero-shot accuracy is within the tolerance of its last value, the baseline.
            candidates = [settings | {name: value} for value in parameter.grid if value >= settings[name]]
            min_accuracy = compute_accuracy(candidates[-1]) - MODEL_SELECTION.baseline_accuracy_tolerance
            settings = next(candidate for candidate in candidates if compute_accuracy(candidate) >= min_accuracy)
    report_progress(1.0)
    fitted_folds = fit_folds(settings)
    return TunedMethod(method_name, settings, validation.compute_validation_score(fitted_folds), fitted_folds)
