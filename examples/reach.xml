<mujoco model="reach">
  <option timestep="0.01" gravity="0 0 0" integrator="implicitfast"/>
  <default>
    <joint axis="0 0 1" damping="0.3" armature="0.01"/>
    <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <body name="upper">
      <joint name="shoulder"/>
      <geom fromto="0 0 0 0.25 0 0"/>
      <body name="lower" pos="0.25 0 0">
        <joint name="elbow" range="10 160"/>
        <geom fromto="0 0 0 0.25 0 0"/>
        <site name="tip" pos="0.25 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="shoulder" joint="shoulder"/>
    <motor name="elbow" joint="elbow"/>
  </actuator>
  <sensor>
    <framelinvel name="speed" objtype="site" objname="tip"/>
  </sensor>
</mujoco>
