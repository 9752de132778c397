"""The libraries' wrappers that an export may lack, by name. Any other may change the action unseen."""

_PACKAGES = (
    "gym", "gym_minigrid", "gymnasium", "minigrid", "rl_zoo", "rl_zoo3", "sb3_contrib", "stable_baselines3",
)  # fmt: skip
_OLD_ZOO = "utils.wrappers"
"""Where RL Zoo kept its wrappers before it was a package."""

_PASSING = {
    "ActionMasker", "AutoResetWrapper", "Autoreset", "ClipReward", "ClipRewardEnv", "DelayedRewardWrapper",
    "DoneOnSuccessWrapper", "Env", "EpisodicLifeEnv", "FireResetEnv", "HumanRendering", "Monitor",
    "NoopResetEnv", "NormalizeReward", "OrderEnforcing", "PassiveEnvChecker", "PlotActionWrapper",
    "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "RewardWrapper", "StepAPICompatibility",
    "TimeLimit", "TransformReward", "TruncatedOnSuccessWrapper", "VecCheckNan", "VecEnv", "VecEnvWrapper",
    "VecForceResetWrapper", "VecMonitor", "VecVideoRecorder", "VectorEnv", "VectorRewardWrapper",
    "VectorWrapper", "Wrapper",
}  # fmt: skip
_RESHAPING = {
    "AtariPreprocessing", "AtariWrapper", "FilterObservation", "FlatObsWrapper", "FlattenObservation",
    "FrameStack", "FrameStackObservation", "GrayScaleObservation", "GrayscaleObservation", "HistoryWrapper",
    "HistoryWrapperObsDict", "ImgObsWrapper", "ReshapeObservation", "ResizeObservation",
    "TimeAwareObservation", "TimeFeatureObsDictWrapper", "TimeFeatureWrapper", "VecExtractDictObs",
    "VecFrameStack", "VecTransposeImage", "WarpFrame", "YAMLCompatResizeObservation",
}  # fmt: skip


def is_libraries(module: str) -> bool:
    """Whether a module is part of a known library, and not the user's code."""
    return module.partition(".")[0] in _PACKAGES or module == _OLD_ZOO


def is_vecnormalize(module: str, name: str) -> bool:
    return name == "VecNormalize" and is_libraries(module)


def passes_on(module: str, name: str) -> bool:
    """Whether the wrapper leaves observations and actions as they are."""
    return name in _PASSING and is_libraries(module)


def reshapes(module: str, name: str) -> bool:
    """Whether the wrapper gives the observation another shape, so that the export's input shows the need."""
    return name in _RESHAPING and is_libraries(module)
