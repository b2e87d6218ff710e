# One model, named ads. Point the two images at your registry, then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - volumes.yaml
  - service.yaml
  - scaling.yaml
  - training.yaml
images:
  - name: dcn-serve # docker build --target serve
    newTag: "0.3.2"
  - name: dcn-train # docker build --target train
    newTag: "0.3.2"
