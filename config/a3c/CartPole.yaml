# num_envs is the number of worker processes.
behaviors:
  CartPole:
    trainer_type: a3c
    hyperparameters:
      batch_size: 64
      learning_rate: 1.0e-3
      beta: 1.0e-3
      max_grad_norm: 0.5
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 0.1
    max_steps: 80000
    summary_freq: 8000
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 2
