apiVersion: modelkiln.dev/v1alpha1
kind: DeviceProfile
metadata: {name: cortex-m7}
spec:
  runtime: Micro
  processors:
    - name: cpu
      rates:
        - {overhead: 500, perOperation: 0.1, perByte: 0.1}
