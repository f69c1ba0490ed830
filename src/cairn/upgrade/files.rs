//! Keeps the workspace's files in step with the cluster.

use anyhow::Result;
use cairn_attest::Policy;
use cairn_model::{ClusterFile, Components};

use crate::workspace::{CLUSTER_FILE, POLICY_FILE, Workspace, edit};

pub fn set_policy(workspace: &Workspace, policy: &Policy) -> Result<()> {
    edit(&workspace.path(POLICY_FILE), Policy::parse, |written| written.clone_from(policy))
}

pub fn set_kubernetes(workspace: &Workspace, kubernetes: &Components) -> Result<()> {
    edit(&workspace.path(CLUSTER_FILE), ClusterFile::parse, |file| file.kubernetes.clone_from(kubernetes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_windows_takes_the_new_version_and_keeps_its_comments() {
        let folder = tempfile::tempdir().unwrap();
        let (path, workspace) = (folder.path().join(CLUSTER_FILE), Workspace::at(folder.path()).unwrap());
        let saved = "\u{feff}# Ours\r\nname = 'a'\r\n [ kubernetes ] \r\nversion = 'v1'\r\n";
        std::fs::write(&path, saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
        let new = Components { version: "v2".into(), components: Default::default() };
        set_kubernetes(&workspace, &new).unwrap();
        assert_eq!(workspace.cluster_alone().unwrap().kubernetes, new);
        assert!(std::fs::read_to_string(&path).unwrap().starts_with("# Ours\r\n"));
    }

    fn image(name: &str) -> String {
        let digests = ["uki", "kernel", "pcr9", "pcr11"].map(|key| format!("{key} = '0x{}'\n", "AB".repeat(32)));
        format!(
            "\n# About {name}.\n[[images]]\nname = '{name}' # kept\n[images.measurements]\ncmdline = ''\n{}",
            digests.concat()
        )
    }

    #[test]
    fn a_policy_keeps_its_comments_and_layout_as_images_come_move_and_go() {
        let folder = tempfile::tempdir().unwrap();
        let (path, workspace) = (folder.path().join(POLICY_FILE), Workspace::at(folder.path()).unwrap());
        let change = |images: fn(&mut Vec<cairn_attest::AcceptedImage>)| {
            let mut policy = workspace.policy().unwrap();
            images(&mut policy.images);
            set_policy(&workspace, &policy).unwrap();
            assert_eq!(workspace.policy().unwrap(), policy);
            std::fs::read_to_string(&path).unwrap()
        };
        let (top, rest) = ("# Ours.\n\nversion = 1\n", "\n# Audited.\n[hardware]\nplatforms = [\n  'gcp', # only\n]\n");
        let (a, b) = (image("a"), image("b"));
        std::fs::write(&path, format!("{top}{a}{rest}{b}# The end.\n")).unwrap();

        let added = change(|images| images.push(cairn_attest::AcceptedImage::new(images[0].measurements.clone())));
        assert!(
            added.starts_with(&format!("{top}{a}{rest}{b}\n[[images]]\n")) && added.ends_with("# The end.\n"),
            "{added}"
        );
        assert_eq!(change(|images| images.truncate(2)), format!("{top}{a}{rest}{b}# The end.\n"));
        assert_eq!(change(|images| images.swap(0, 1)), format!("{top}{rest}{b}{a}# The end.\n"));
        assert_eq!(change(|images| drop(images.remove(0))), format!("{top}{rest}{a}# The end.\n"));
    }

    #[test]
    fn a_new_version_changes_only_its_values_in_any_layout() {
        let folder = tempfile::tempdir().unwrap();
        let (path, workspace) = (folder.path().join(CLUSTER_FILE), Workspace::at(folder.path()).unwrap());
        let [old, new] = ["old", "new"].map(cairn_model::Digest::of);
        for layout in [
            "[kubernetes] # pinned\n# By the board.\nversion = VERSION # LTS\n[kubernetes.components]\nkubelet = DIGEST # ok\n",
            "kubernetes.version = VERSION # LTS\nkubernetes.components.kubelet = DIGEST\n",
            "kubernetes = { version = VERSION, components = { kubelet = DIGEST } } # LTS\n",
        ] {
            let file = |version: &str, digest| {
                format!(
                    "name = 'a'\n{}",
                    layout.replace("VERSION", &format!("{version:?}")).replace("DIGEST", &format!("\"{digest}\""))
                )
            };
            std::fs::write(&path, file("v1", old)).unwrap();
            set_kubernetes(
                &workspace,
                &Components { version: "v2".into(), components: [("kubelet".into(), new)].into() },
            )
            .unwrap();
            assert_eq!(std::fs::read_to_string(&path).unwrap(), file("v2", new));
        }
    }
}
