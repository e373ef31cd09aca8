{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "modelkiln.clusterName" . }}:view
  labels:
    {{- include "modelkiln.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [modelkiln.dev], resources: [models, models/status, deviceprofiles], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "modelkiln.clusterName" . }}:edit
  labels:
    {{- include "modelkiln.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [modelkiln.dev], resources: [models], verbs: [create, update, patch, delete, deletecollection]}
{{- end }}
