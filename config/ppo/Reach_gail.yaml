# Imitation with no extrinsic reward. Make the demo with: rltrain record results/EXPERT --out demos/Reach.demo
behaviors:
  Reach:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      learning_rate: 2.0e-3
      beta: 1.0e-3
      num_epoch: 4
    network_settings: &id001
      normalize: true
      hidden_units: 64
    reward_signals:
      gail:
        gamma: 0.95
        strength: 0.1
        demo_path: demos/Reach.demo
        use_actions: true
        learning_rate: 1.0e-3
        network_settings: *id001
    max_steps: 150000
    summary_freq: 15000
env_settings:
  env_path: gym:rltrain_mocks:Reach-v0
  num_envs: 16
