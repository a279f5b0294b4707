behaviors:
  CartPole:
    trainer_type: sac
    hyperparameters:
      batch_size: 128
      buffer_size: 100000
      buffer_init_steps: 1000
      learning_rate: 6.0e-4
      learning_rate_schedule: linear
      steps_per_update: 8
      init_entcoef: 0.05
      tau: 0.01
      n_step: 5
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.995
        strength: 0.1
    max_steps: 80000
    summary_freq: 8000
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 8
