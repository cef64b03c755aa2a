{{- if eq .Values.tls.mode "cert-manager" }}
# A long-lived CA signs the webhook's certificate, so that a renewal of that needs no new caBundle.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: readylatch-self-signed
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: readylatch-issuer
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  isCA: true
  commonName: readylatch webhook CA
  duration: 87600h0m0s
  secretName: readylatch-issuer
  privateKey: {algorithm: ECDSA}
  issuerRef: {kind: Issuer, name: readylatch-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  ca: {secretName: readylatch-issuer}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: readylatch-tls
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  dnsNames: ["readylatch.{{ .Release.Namespace }}.svc"]
  secretName: readylatch-tls
  privateKey: {algorithm: ECDSA}
  issuerRef: {kind: Issuer, name: readylatch}
{{- end }}
