behaviors:
  CartPole:
    trainer_type: sac
    hyperparameters:
      batch_size: 128
      buffer_size: 50000
      buffer_init_steps: 1000
      learning_rate: 1.0e-3
      learning_rate_schedule: linear
      steps_per_update: 8
      init_entcoef: 0.2
      tau: 0.01
      n_step: 3
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 0.1
    max_steps: 50000
    summary_freq: 5000
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 8
