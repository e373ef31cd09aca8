# A cluster can't read this folder, so the files go into a ConfigMap and the Model is pointed at that.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [model.yaml]
configMapGenerator:
  - name: digits-files
    files: [digits.onnx, check.npz, calibration.npz]
    options: {disableNameSuffixHash: true}
patches:
  - target: {kind: Model}
    patch: |-
      - op: replace
        path: /spec/source
        value: {configMapRef: {name: digits-files, key: digits.onnx}}
      - op: replace
        path: /spec/check
        value: {configMapRef: {name: digits-files, key: check.npz}}
      - op: replace
        path: /spec/devices/2/quantization/calibration
        value: {configMapRef: {name: digits-files, key: calibration.npz}}
