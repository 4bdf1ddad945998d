from modularl_td3 import resume, train

run = train("Pendulum-v1", out="runs/pendulum", gamma=0.99)
run = resume("runs/pendulum", steps=30_000)
print(run.evaluate(episodes=50).mean())
