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
      exploration_fraction: 0.12
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 0.1
    max_steps: 100000
    summary_freq: 10000
    stop:
      reward: 500  # DQN's policy comes and goes on CartPole, so stop at a good one
evaluation:
  every_steps: 3000
  episodes: 32
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 8
