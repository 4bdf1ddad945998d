"""The public names by page, each with its public members. Whatever is listed here is promised.

A member is listed where it is first public, and is public in subclasses too.
"""

RETURNED = ("Run", "Policy", "Estimate")  # users get them, and never call their constructors
STATE = "state_dict load_state_dict"

TOPICS: dict[str, dict[str, str]] = {
    "training": {
        "train": "",
        "resume": "",
        "sweep": "",
        "report": "",
        "Run": "policy metrics evaluate score stop",
        "InputError": "",
        "RunError": "",
    },
    "policies": {
        "load_policy": "",
        "estimate_return": "",
        "datasets.estimation.Estimate": "",
        "policies.predicting.Policy": "predict reset",
    },
    "losses": {
        "TD3Loss": "forward value_loss actor_loss set_keys make_value_estimator "
        "actor_parameters critic_parameters phases "
        "combine_next_values critic_distance actor_objective "
        "act target_act smooth_action unit_action q_values target_q_values frozen_q_values "
        "joined_q_values q_and_next_values act_and_values "
        "bootstrap value_result actor_result gamma policy_noise noise_clip",
        "ModernTD3Loss": "",
        "CategoricalTD3Loss": "combine_next_values critic_distance",
        "AdaptiveSupport": "forward observe observe_values",
        "TD3BCLoss": "actor_loss",
        "ReBRACLoss": "",
        "TD7Loss": "update_targets",
        "TargetNoise": "sigma clip",
        "SoftUpdate": "step tau",
    },
    "learners": {
        "Learner": f"update learn reset_optimizers {STATE} loss lr max_grad_norm tau batch_size",
        "Phase": "",
        "TD3Learner": "policy_delay",
        "TD3Stepper": "",
        "DQNLearner": "",
        "PPOLearner": "learn_from_rollout",
        "ActorPruner": "prune step sparsity",
        "PolicyKeeper": f"policy keep release learned {STATE}",
        "AveragedPolicy": "",
        "PolicyCheckpoints": "record",
        "agents.TD3": "init act_train act_eval observe update save load load_actor",
    },
    "networks": {
        "Architecture": "from_env for_actor for_critic input_keys observation_keys "
        "observation_size action_size flatten",
        "make_actor": "",
        "make_gaussian_actor": "",
        "make_critic": "",
        "make_q_network": "",
        "make_categorical_actor": "",
        "make_value_network": "",
        "make_td7_actor": "",
        "make_td7_critic": "",
        "make_td7_encoder": "",
        "ObservationInput": "",
        "ActionInput": "",
        "ActionOutput": "",
        "HistoryWindow": "add_next",
        "share_encoders": "",
        "normalize_weights": "",
    },
    "exploration": {
        "GaussianNoise": "current_sigma",
        "OUNoise": "",
        "HeldNoise": "",
        "EpisodeNoise": "",
        "EpsilonGreedy": "current_epsilon",
    },
    "replay": {
        "NStep": f"__call__ flush {STATE}",
        "PrioritizedSampler": "lap update_priority",
        "Hindsight": f"__call__ flush {STATE}",
        "NextAction": "__call__ flush",
        "RandomShift": "",
        "RecentMemory": "",
        "SuccessMemory": "extend mark cut",
        "UpdateSchedule": "due",
        "load_transitions": "",
    },
    "environments": {
        "make_env": "",
        "TensorEnv": "initial_state transition observe",
        "MuJoCoEnv": "observe rewards terminated privileged initial_state update_state randomize "
        "apply_action load_model joint body site sensor parameter",
        "DeviceCollector": f"collect reset set_seed take_info {STATE} shutdown",
    },
    "recipes": {
        "setting": "",
        "Recipe": "make_learner make_critic learning_rate derived preset_for review unused",
        "Unused": "",
        "OffPolicyRecipe": "replay_transforms make_exploration make_keeper make_pruner",
        "ActorCriticRecipe": "make_loss make_critics critic_outputs loss_arguments smoothing "
        "phases learner_arguments",
        "TD3Recipe": "",
        "TD3ModernRecipe": "",
        "TD3CrossRecipe": "",
        "TD7Recipe": "",
        "TD3BCRecipe": "",
        "ReBRACRecipe": "",
        "FastTD3Recipe": "",
        "DDPGRecipe": "",
        "DQNRecipe": "",
        "PPORecipe": "",
    },
}
