//! One boot of a TDX guest without a TPM. Its evidence is signed under a root that the test made.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use cairn_attest::{AcceptedImage, Admission, Bytes, Policy};
use cairn_host::guest::KernelFiles;
use cairn_host::hardware::{Devices, Hardware};
use cairn_model::{
    AgentEvent, Components, Digest, Digest384, Identity, ImageMeasurements, MachineId, NodeConfig, NodeId, Platform,
    Processor, PublicKey, SigningKey,
};

use super::process::reach;
use crate::support::MAKERS;
use crate::support::ccel::{CMDLINE, Ccel, sample_measurements};
use crate::support::kernel::{Files, Kernel};
use crate::support::vendor::tdx::MR_TD;

const IMAGE: &str = "v1";
/// What the vendor's double puts in the platform's certificate.
const PPID: [u8; 16] = [0x1d; 16];

pub struct Guest {
    /// The number of its machine.
    pub machine: u8,
    /// The identity key that this boot makes.
    pub key: SigningKey,
    /// Whom its configuration names.
    pub owner: PublicKey,
    configuration: String,
    kernel: Files,
    /// All that RTMR 3 was extended with.
    extended: Mutex<Vec<Digest384>>,
}

impl Guest {
    pub fn new(machine: u8, key: SigningKey, configuration: String) -> Arc<Self> {
        let kernel = Kernel::default();
        let mut state = kernel.state();
        state.processor = Some(Processor::Tdx);
        state.has_driver = true;
        state.host_data = machine;
        state.ccel = Some(Ccel::of_boot(&sample_measurements(IMAGE)));
        state.rtmr3 = Some(Digest384::ZERO);
        drop(state);
        let owner = NodeConfig::parse(configuration.as_bytes()).unwrap().owner_key;
        Arc::new(Self { machine, key, owner, configuration, kernel: Files::Here(kernel), extended: Mutex::default() })
    }

    /// As a starting agent does.
    pub fn open(self: &Arc<Self>, run: &Path) -> Result<Hardware> {
        let devices = Devices { tcti: "", firmware_log: &run.join("no-tpm"), kernel: self.clone() };
        let hardware = Hardware::open(devices, None, run)?;
        hardware.measure_configuration(self.configuration.as_bytes())?;
        Ok(hardware)
    }

    pub fn id(&self) -> NodeId {
        self.key.public().node_id()
    }

    pub fn config(&self) -> NodeConfig {
        NodeConfig::parse(self.configuration.as_bytes()).unwrap()
    }

    pub fn has_identity(&self) -> bool {
        self.extended.lock().unwrap().len() > 1
    }

    /// Whether the register holds the configuration, this identity, and nothing else.
    pub fn has_measured(&self, identity: Identity) -> bool {
        let events = [AgentEvent::Configuration(self.configuration.clone().into()), AgentEvent::Identity(identity)];
        *self.extended.lock().unwrap() == events.map(|event| Digest384::of(event.encode()))
    }
}

impl KernelFiles for Guest {
    fn exists(&self, path: &Path) -> io::Result<bool> {
        self.kernel.exists(path)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut content = self.kernel.read(path)?;
        // Only the CCEL's padding is longer, and an unoptimised build is slow to count that.
        content.truncate(8 << 10);
        Ok(content)
    }

    fn write(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        if !path.ends_with("rtmr3:sha384") {
            return self.kernel.write(path, content);
        }
        reach("extending the register");
        self.kernel.write(path, content)?;
        self.extended.lock().unwrap().push(content.try_into().unwrap());
        reach("extended the register");
        Ok(())
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.kernel.create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.kernel.remove_dir(path)
    }
}

/// The programs of Kubernetes in the image.
pub fn kubernetes() -> Components {
    Components { version: "v1.34.3".into(), components: [("kubelet".into(), Digest::of("it"))].into() }
}

/// Admits every such guest at once. It names no owner, so only the admission's own check keeps out another's node.
pub fn policy() -> Policy {
    let tdx = sample_measurements(IMAGE);
    let mut policy = Policy { admission: Admission::Automatic, ..Policy::default() };
    let mut everything = Policy::default();
    MAKERS.trust(&mut everything);
    policy.hardware.platforms = vec![Platform::Tdx];
    policy.hardware.roots = everything.hardware.roots;
    policy.hardware.tdx.measurements = vec![Bytes(MR_TD)];
    policy.hardware.tdx.machines = vec![MachineId(Digest::of_parts("cairn tdx platform", &[&PPID]).0)];
    policy.firmware.rtmr0_values = everything.firmware.rtmr0_values;
    policy.collateral = everything.collateral;
    let measurements = ImageMeasurements {
        loader: None,
        uki: Digest::of("uki"),
        kernel: Digest::of("kernel"),
        cmdline: CMDLINE.into(),
        pcr9: Digest::ZERO,
        pcr11: Digest::ZERO,
        sha384: None,
        tdx: Some(tdx),
    };
    policy.images = vec![AcceptedImage { name: IMAGE.into(), control_plane: true, measurements }];
    policy
}
