# The types and required fields of KubeRay's ray.io/v1 RayCluster, for the fields that we use.
# Pod templates are checked against the Kubernetes schema.
type: object
required: [apiVersion, kind, metadata, spec]
properties:
  apiVersion: {const: ray.io/v1}
  spec:
    type: object
    additionalProperties: false
    required: [headGroupSpec]
    properties:
      rayVersion: {type: string}
      headGroupSpec:
        type: object
        additionalProperties: false
        required: [rayStartParams, template]
        properties:
          rayStartParams: &parameters {type: object, additionalProperties: {type: string}}
          template: {type: object}
      workerGroupSpecs:
        type: array
        items:
          type: object
          additionalProperties: false
          required: [groupName, minReplicas, maxReplicas, rayStartParams, template]
          properties:
            groupName: {type: string}
            replicas: {type: integer}
            minReplicas: {type: integer}
            maxReplicas: {type: integer}
            rayStartParams: *parameters
            template: {type: object}
