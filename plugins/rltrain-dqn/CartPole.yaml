behaviors:
  CartPole:
    trainer_type: dqn
    hyperparameters:
      batch_size: 128
      buffer_size: 100000
      buffer_init_steps: 1000
      learning_rate: 1.0e-3
      learning_rate_schedule: linear
      steps_per_update: 8
      tau: 0.02
      n_step: 3
      exploration_initial_eps: 1.0
      exploration_fraction: 0.2
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 0.1
    max_steps: 60000
    summary_freq: 6000
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 8
