"""The ways in which `DeviceCollector` steps an environment, each as cheap as that env allows."""
