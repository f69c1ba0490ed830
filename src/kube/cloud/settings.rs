//! Each cloud's configuration file and credential, in the form that its controllers read.

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_model::{Cloud, CloudCredential, CloudSpec, ClusterName};
use serde_json::{Map, Value, json};

/// Of the ConfigMap and the Secret in `addons/cloud-settings.yaml`.
const NAME: &str = "cairn-cloud";
/// Where the controllers mount both.
const FOLDER: &str = "/etc/cloud";
const INI_FILE: &str = "cloud.conf";
const AZURE_FILE: &str = "azure.json";
const GCP_KEY_FILE: &str = "key.json";

#[derive(Default)]
pub struct Settings {
    pub environment: Vec<Value>,
    file: &'static str,
    pub public: Map<String, Value>,
    pub secret: Map<String, Value>,
}

impl Settings {
    pub fn new(cluster: &ClusterName, cloud: &CloudSpec, credential: Option<&CloudCredential>) -> Self {
        let mut settings = Self::default();
        match cloud.provider {
            Cloud::Aws => settings.aws(cluster, cloud, credential),
            Cloud::Gcp => settings.gcp(cloud, credential),
            Cloud::Azure => settings.azure(cloud, credential),
        }
        settings
    }

    pub fn flag(&self) -> String {
        format!("--cloud-config={FOLDER}/{}", self.file)
    }

    fn aws(&mut self, cluster: &ClusterName, cloud: &CloudSpec, credential: Option<&CloudCredential>) {
        self.ini(&[("Region", cloud.region.as_deref()), ("KubernetesClusterID", Some(cluster.as_str()))]);
        self.environment.push(json!({ "name": "AWS_REGION", "value": cloud.region }));
        let Some(CloudCredential { id, secret, .. }) = credential else { return };
        for (name, value) in [("AWS_ACCESS_KEY_ID", id.as_str()), ("AWS_SECRET_ACCESS_KEY", secret.as_str())] {
            self.keep_secret(name, value);
            let source = json!({ "secretKeyRef": { "name": NAME, "key": name } });
            self.environment.push(json!({ "name": name, "valueFrom": source }));
        }
    }

    fn gcp(&mut self, cloud: &CloudSpec, credential: Option<&CloudCredential>) {
        self.ini(&[
            ("project-id", cloud.project.as_deref()),
            ("network-name", cloud.network.as_deref()),
            ("subnetwork-name", cloud.subnet.as_deref()),
            ("node-tags", cloud.firewall.as_deref()),
            ("multizone", Some("true")),
            // Otherwise it takes the instance's own token, whatever the environment says.
            ("token-url", credential.map(|_| "nil")),
        ]);
        if let Some(credential) = credential {
            self.keep_secret(GCP_KEY_FILE, credential.expose());
            let path = format!("{FOLDER}/{GCP_KEY_FILE}");
            self.environment.push(json!({ "name": "GOOGLE_APPLICATION_CREDENTIALS", "value": path }));
        }
    }

    /// One file holds the settings and the password.
    fn azure(&mut self, cloud: &CloudSpec, credential: Option<&CloudCredential>) {
        let mut file = json!({
            "cloud": "AzurePublicCloud",
            "location": cloud.region,
            "subscriptionId": cloud.subscription,
            "resourceGroup": cloud.resource_group,
            "vnetName": cloud.network,
            "subnetName": cloud.subnet,
            "securityGroupName": cloud.firewall,
            // It also covers VMs that are in no scale set.
            "vmType": "vmss",
            "enableVmssFlexNodes": true,
            "loadBalancerSku": "standard",
            "useInstanceMetadata": true,
            "useManagedIdentityExtension": credential.is_none(),
            "userAssignedIdentityID": cloud.identity,
            "tenantId": credential.map(|credential| &credential.tenant),
            "aadClientId": credential.map(|credential| &credential.id),
            "aadClientSecret": credential.map(|credential| credential.secret.as_str()),
        });
        if let Value::Object(fields) = &mut file {
            fields.retain(|_, value| !value.is_null());
        }
        self.file = AZURE_FILE;
        self.keep_secret(AZURE_FILE, &file.to_string());
    }

    /// [`CloudSpec::check`] has left no value that would need escaping.
    fn ini(&mut self, entries: &[(&str, Option<&str>)]) {
        let lines = entries.iter().filter_map(|(key, value)| value.map(|value| format!("{key} = \"{value}\"\n")));
        self.file = INI_FILE;
        self.public.insert(INI_FILE.into(), format!("[global]\n{}", lines.collect::<String>()).into());
    }

    fn keep_secret(&mut self, name: &str, value: &str) {
        self.secret.insert(name.into(), BASE64_STANDARD.encode(value).into());
    }
}
