{{- define "modelkiln.name" -}}
{{- ternary .Release.Name (printf "%s-modelkiln" .Release.Name) (contains "modelkiln" .Release.Name) | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{/* Releases in different namespaces may share a name. */}}
{{- define "modelkiln.clusterName" -}}
{{ include "modelkiln.name" . }}:{{ .Release.Namespace }}
{{- end -}}

{{- define "modelkiln.selector" -}}
app.kubernetes.io/name: modelkiln
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "modelkiln.labels" -}}
{{ include "modelkiln.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "modelkiln.metadata" -}}
name: {{ include "modelkiln.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "modelkiln.labels" . | nindent 2 }}
{{- end -}}

{{- define "modelkiln.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end -}}

{{- define "modelkiln.serviceUrl" -}}
http://{{ include "modelkiln.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- if ne (int .Values.service.port) 80 }}:{{ .Values.service.port }}{{ end }}
{{- end -}}
