apiVersion: modelkiln.dev/v1alpha1
kind: DeviceProfile
metadata: {name: android-gpu}
spec:
  runtime: LiteRt
  processors:
    - name: cpu
      rates:
        - {overhead: 500, perOperation: 0.1, perByte: 0.1}
