"""The settings that each of BenchMARL's own VMAS and PettingZoo MPE scenarios takes. A test checks them."""

VMAS_ENVIRONMENT = """
    max_steps group_map dict_spaces multidiscrete_actions grad_enabled terminated_truncated from_pixels
    pixels_only frame_skip
"""
VMAS = {
    "balance": "n_agents package_mass random_package_pos_on_line",
    "ball_passage": "fixed_passage n_passages random_start_angle",
    "ball_trajectory": "dist_shaping_factor joints pos_shaping_factor speed_shaping_factor",
    "buzz_wire": "collision_reward max_speed_1 pos_shaping_factor random_start_angle",
    "discovery": """
        agent_collision_penalty agents_per_target covering_range covering_rew_coeff lidar_range
        min_dist_between_entities n_agents n_lidar_rays_agents n_lidar_rays_entities n_targets shared_reward
        targets_respawn time_penalty use_agent_lidar x_semidim y_semidim
    """,
    "dispersion": "food_radius n_agents n_food penalise_by_time pos_range share_reward",
    "dropout": "energy_coeff n_agents start_same_point",
    "flocking": """
        collision_reward dist_shaping_factor min_dist_between_entities n_agents n_lidar_rays n_obstacles
    """,
    "football": """
        agent_size ai_blue_agents ai_decision_strength ai_precision_strength ai_red_agents ai_strength
        ball_mass ball_max_speed ball_size dense_reward dense_reward_ratio dict_obs disable_ai_red
        distance_to_ball_trigger enable_shooting formation_agents_per_column formation_noise goal_depth
        goal_size max_speed n_blue_agents n_red_agents n_traj_points observe_adversaries observe_teammates
        only_blue_formation physically_different pitch_length pitch_width pos_shaping_factor_agent_ball
        pos_shaping_factor_ball_goal randomise_formation_indices scoring_reward shooting_angle shooting_radius
        spawn_in_formation u_multiplier u_rot_multiplier u_shoot_multiplier viewer_size
    """,
    "give_way": """
        a_range agent_collision_penalty box_agents done_on_completion dt_delay energy_rew_coeff final_reward
        linear_friction min_input_norm mirror_passage obs_noise observe_rel_pos obstacle_collision_penalty
        passage_collision_penalty pos_shaping_factor use_velocity_controller v_range
    """,
    "joint_passage": """
        all_passed_rot asym_package collision_reward energy_reward_coeff fixed_passage joint_angle_obs_noise
        joint_length mass_position mass_ratio max_speed_1 n_passages obs_noise observe_joint_angle
        pos_shaping_factor random_goal_angle random_start_angle rot_shaping_factor use_controller
    """,
    "joint_passage_size": """
        asym_package collision_reward energy_reward_coeff fixed_passage joint_angle_obs_noise joint_length
        mass_position mass_ratio max_speed_1 middle_angle_180 n_passages obs_noise observe_joint_angle
        pos_shaping_factor random_goal_angle random_start_angle rot_shaping_factor use_vel_controller
    """,
    "multi_give_way": """
        a_range agent_collision_penalty box_agents comms_range energy_rew_coeff final_reward linear_friction
        min_input_norm n_agents obs_noise obstacle_collision_penalty passage_collision_penalty
        pos_shaping_factor shared_rew u_range
    """,
    "navigation": """
        agent_collision_penalty agent_radius agents_with_same_goal collisions comms_range enforce_bounds
        final_reward lidar_range n_agents n_lidar_rays observe_all_goals pos_shaping_factor shared_rew
        split_goals world_spawning_x world_spawning_y
    """,
    "passage": "n_passages shared_reward",
    "reverse_transport": "n_agents package_length package_mass package_width",
    "sampling": """
        agent_radius collisions comms_range cov grid_spacing lidar_range n_agents n_gaussians norm shared_rew
        spawn_same_pos xdim ydim
    """,
    "simple_adversary": "n_adversaries n_agents",
    "simple_crypto": "dim_c",
    "simple_push": "",
    "simple_reference": "",
    "simple_speaker_listener": "",
    "simple_spread": "n_agents obs_agents",
    "simple_tag": """
        adversaries_share_rew agents_share_rew bound num_adversaries num_good_agents num_landmarks observe_pos
        observe_same_team observe_vel respawn_at_catch shape_adversary_rew shape_agent_rew
    """,
    "simple_world_comm": "num_adversaries num_food num_forests num_good_agents num_landmarks",
    "transport": "n_agents n_packages package_length package_mass package_width",
    "wheel": "desired_velocity line_length line_mass n_agents",
    "wind_flocking": """
        cover_angle_tolerance desired_vel dist_shaping_factor energy_shaping_factor f_range horizon
        observe_pos observe_rel_pos observe_rel_vel pos_shaping_factor rot_shaping_factor use_controller
        v_range vel_shaping_factor wind wind_shaping_factor
    """,
}

MPE_ENVIRONMENT = """
    task max_cycles continuous_actions dynamic_rescaling group_map use_mask done_on_any
"""
MPE = {
    "simple_adversary": "N",
    "simple_crypto": "",
    "simple_push": "",
    "simple_reference": "local_ratio",
    "simple_speaker_listener": "",
    "simple_spread": "N local_ratio",
    "simple_tag": "num_good num_adversaries num_obstacles",
    "simple_world_comm": "num_good num_adversaries num_obstacles num_food num_forests",
}
