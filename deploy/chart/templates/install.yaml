{{/* Written by deploy/generate_chart.py. Do not edit. */}}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuwb-test
value: -1000000
preemptionPolicy: Never
description: 'GPU tests: any tenant preempts them, and no autoscaler adds a node for them.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-nodes.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - nodes
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  validations:
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    message: a runner may change only its own node
    reason: Forbidden
  - expression: object.metadata.?labels.orValue({}).all(k, k.startsWith('gpuwb/gpu_health_check.') || k.startsWith('amd.testrunner.gpu_health_check.') || k.startsWith('testrunner.amd.com.gpu_health_check.') || k == 'gpuwb/verdict' || (k in oldObject.metadata.?labels.orValue({}) && oldObject.metadata.?labels.orValue({})[k] == object.metadata.?labels.orValue({})[k])) && oldObject.metadata.?labels.orValue({}).all(k, k.startsWith('gpuwb/gpu_health_check.') || k.startsWith('amd.testrunner.gpu_health_check.') || k.startsWith('testrunner.amd.com.gpu_health_check.') || k == 'gpuwb/verdict' || k in object.metadata.?labels.orValue({}))
    message: a runner may change only gpuwb's test labels
    reason: Forbidden
  - expression: object.metadata.?annotations.orValue({}).all(k, k == 'gpuwb/state' || (k in oldObject.metadata.?annotations.orValue({}) && oldObject.metadata.?annotations.orValue({})[k] == object.metadata.?annotations.orValue({})[k])) && oldObject.metadata.?annotations.orValue({}).all(k, k == 'gpuwb/state' || k in object.metadata.?annotations.orValue({}))
    message: a runner may change only gpuwb's annotation
    reason: Forbidden
  - expression: object.spec == oldObject.spec && object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    message: a runner may change nothing else on a node
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-nodes.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-nodes.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-leases.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - coordination.k8s.io
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - leases
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  validations:
  - expression: 'request.userInfo.?extra[?''authentication.kubernetes.io/node-name''].orValue([]) == [(request.operation == ''DELETE'' ? oldObject : object).metadata.name]'
    message: a runner may hold only its own node's Lease
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-leases.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-leases.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-pods.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - DELETE
      resources:
      - pods
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  validations:
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([]) == [oldObject.metadata.name]
    message: a runner may delete only its own pod
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-pods.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-pods.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-configmaps.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - configmaps
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  validations:
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.?annotations[?'gpuwb/node'].orValue('')] && object.metadata.?labels[?'gpuwb/kind'].orValue('') == 'record' && object.metadata.name.startsWith('record-')
    message: a runner may write only records of its own node
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-configmaps.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-configmaps.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-events.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - events
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  - name: subject
    expression: request.namespace == '{{ $.Release.Namespace }}' && object.involvedObject.?kind.orValue('') != 'Node'
  validations:
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.?source.?host.orValue('')] && object.involvedObject.?kind.orValue('') == 'Pod' && ['gpuwb/hostname', 'testrunner.amd.com/hostname'].all(k, size(object.source.host) > 63 || object.metadata.?labels[?k].orValue(object.source.host) == object.source.host)
    message: a runner may write only Events of its own node
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-events.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-events.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-node-events.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - events
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  - name: subject
    expression: '!(request.namespace == ''{{ $.Release.Namespace }}'' && object.involvedObject.?kind.orValue('''') != ''Node'')'
  validations:
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.?source.?host.orValue('')] && ['gpuwb/hostname', 'testrunner.amd.com/hostname'].all(k, size(object.source.host) > 63 || object.metadata.?labels[?k].orValue(object.source.host) == object.source.host) && request.namespace == 'default' && object.involvedObject.?kind.orValue('') == 'Node' && request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.involvedObject.?name.orValue('')] && object.?reason.orValue('').startsWith('GpuwbFailure')
    message: a runner may write only Events of its own node's failures
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-node-events.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-node-events.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuwb-runner-nodes-status.{{ $.Release.Namespace }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - nodes/status
  matchConditions:
  - name: runner
    expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:gpuwb-runner'
  validations:
  - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    message: a runner may change only its own node
    reason: Forbidden
  - expression: object.status.?conditions.orValue([]).filter(c, c.type != 'GpuwbFailure') == oldObject.status.?conditions.orValue([]).filter(c, c.type != 'GpuwbFailure') && dyn(object.status).all(k, k == 'conditions' || dyn(object.status)[?k] == dyn(oldObject.status)[?k]) && dyn(oldObject.status).all(k, k == 'conditions' || dyn(oldObject.status)[?k] == dyn(object.status)[?k]) && object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?annotations == oldObject.metadata.?annotations && object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    message: a runner may change only the condition GpuwbFailure in a node's status
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuwb-runner-nodes-status.{{ $.Release.Namespace }}
spec:
  policyName: gpuwb-runner-nodes-status.{{ $.Release.Namespace }}
  validationActions:
  - Deny
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuwb-runner
  namespace: {{ quote $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwb-runner
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - patch
- apiGroups:
  - ''
  resources:
  - nodes/status
  verbs:
  - patch
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwb-runner
  namespace: {{ quote $.Release.Namespace }}
rules:
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - pods/log
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwb-runner.{{ $.Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwb-runner
subjects:
- kind: ServiceAccount
  name: gpuwb-runner
  namespace: {{ quote $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuwb-runner
  namespace: {{ quote $.Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuwb-runner
subjects:
- kind: ServiceAccount
  name: gpuwb-runner
  namespace: {{ quote $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwb-viewer
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceslices
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwb-viewer
  namespace: {{ quote $.Release.Namespace }}
rules:
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuwb-operator
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceslices
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - nodes/status
  verbs:
  - patch
- apiGroups:
  - apps
  resources:
  - daemonsets
  verbs:
  - list
- apiGroups:
  - amd.com
  resources:
  - deviceconfigs
  verbs:
  - get
- apiGroups:
  - node.k8s.io
  resources:
  - runtimeclasses
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - devicetaintrules
  verbs:
  - list
  - create
  - delete
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwb-operator
  namespace: {{ quote $.Release.Namespace }}
rules:
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - limitranges
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - pods/log
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaimtemplates
  verbs:
  - get
  - create
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - resourcequotas
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - get
  resourceNames:
  - gpuwb-settings
- apiGroups:
  - ''
  resources:
  - serviceaccounts
  verbs:
  - get
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuwb-workbench
  namespace: {{ quote $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuwb-workbench.{{ $.Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuwb-operator
subjects:
- kind: ServiceAccount
  name: gpuwb-workbench
  namespace: {{ quote $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuwb-workbench
  namespace: {{ quote $.Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuwb-operator
subjects:
- kind: ServiceAccount
  name: gpuwb-workbench
  namespace: {{ quote $.Release.Namespace }}
{{- range uniq .Values.exporterNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuwb-exporters
  namespace: {{ quote . }}
rules:
- apiGroups:
  - ''
  resources:
  - pods/proxy
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuwb-exporters.{{ $.Release.Namespace }}
  namespace: {{ quote . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuwb-exporters
subjects:
- kind: ServiceAccount
  name: gpuwb-workbench
  namespace: {{ quote $.Release.Namespace }}
{{- end }}
