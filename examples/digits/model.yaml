# Without a cluster:  kiln compile -f examples/digits/model.yaml -o out
# In a cluster:       kubectl apply -k examples/digits
apiVersion: modelkiln.dev/v1alpha1
kind: Model
metadata:
  name: digits
spec:
  source: {url: digits.onnx}
  check: {url: check.npz} # what scikit-learn answers for 64 images
  devices:
    - name: cpu
    - name: android-gpu
    - name: cortex-m7
      quantization:
        mode: int8
        calibration: {url: calibration.npz}
      budget: {latency: 5ms, memory: 16Ki, size: 16Ki}
      emit: [c]
