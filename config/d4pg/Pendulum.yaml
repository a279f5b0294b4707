behaviors:
  Pendulum:
    trainer_type: d4pg
    hyperparameters:
      batch_size: 128
      learning_rate: 1.0e-3
      critic_learning_rate: 2.0e-3
      steps_per_update: 2
      v_min: -60.0
      v_max: 0.0
      tau: 0.01
    network_settings:
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.98
        strength: 0.1
    max_steps: 12000
    summary_freq: 1200
env_settings:
  env_path: gym:Pendulum-v1
  num_envs: 2
