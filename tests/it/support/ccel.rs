//! What a TDX guest's firmware, loader and kernel leave in the CCEL and the RTMRs.

use cairn_model::{Digest384, TdxMeasurements, text};

pub const CMDLINE: &str = "console=ttyS0 roothash=00";
pub const CALLING: &str = "Calling EFI Application from Boot Option";

pub const EV_SEPARATOR: u32 = 4;
pub const EV_EVENT_TAG: u32 = 6;
pub const EV_IPL: u32 = 0xd;
pub const EV_APPLICATION: u32 = 0x8000_0003;
pub const EV_GPT: u32 = 0x8000_0006;
pub const EV_ACTION: u32 = 0x8000_0007;
const EV_NO_ACTION: u32 = 3;
const EV_VARIABLE: u32 = 0x8000_0001;
const SHA384: [u8; 2] = [0x0c, 0];

/// The measurements of an image with this name, whose command line is [`CMDLINE`].
pub fn sample_measurements(name: &str) -> TdxMeasurements {
    let part = |part| Digest384::of(format!("{part} of {name}"));
    TdxMeasurements {
        loader: Some(part("loader")),
        uki: part("uki"),
        kernel: part("kernel"),
        sections: vec![Digest384::of(".linux\0"), part("sections")],
        kernel_input: vec![Digest384::of(text::uefi_string(CMDLINE)), part("initrd")],
    }
}

#[derive(Clone)]
pub struct Record {
    pub rtmr: usize,
    pub kind: u32,
    pub digest: Digest384,
    pub data: Vec<u8>,
}

impl Record {
    /// One whose digest is that of its data.
    pub fn of(rtmr: usize, kind: u32, data: impl AsRef<[u8]>) -> Self {
        Self { rtmr, kind, digest: Digest384::of(&data), data: data.as_ref().into() }
    }

    /// One whose digest stands for something outside the log.
    pub fn opaque(rtmr: usize, kind: u32, digest: Digest384) -> Self {
        Self { rtmr, kind, digest, data: Vec::new() }
    }
}

#[derive(Clone)]
pub struct Ccel(pub Vec<Record>);

impl Ccel {
    /// A boot of this image from its disk, with no TPM.
    pub fn of_boot(image: &TdxMeasurements) -> Self {
        let program = |digest| Record::opaque(1, EV_APPLICATION, digest);
        let mut records = vec![
            Record::of(0, EV_VARIABLE, "settings"),
            Record::of(0, EV_SEPARATOR, [0; 4]),
            Record::of(1, EV_ACTION, CALLING),
            Record::of(1, EV_SEPARATOR, [0; 4]),
            Record::of(1, EV_GPT, "EFI PART, and the rest of a table"),
        ];
        records.extend(image.loader.into_iter().chain([image.uki]).map(program));
        records.extend(image.sections.iter().map(|digest| Record::opaque(2, EV_IPL, *digest)));
        records.push(program(image.kernel));
        records.extend(image.kernel_input.iter().map(|digest| Record::opaque(2, EV_EVENT_TAG, *digest)));
        let exit = |step| Record::of(1, EV_ACTION, format!("Exit Boot Services {step}"));
        records.extend(["Invocation", "Returned with Success"].map(exit));
        Self(records)
    }

    /// RTMR 3 is zero, unless a record names it.
    pub fn rtmrs(&self) -> [[u8; 48]; 4] {
        let of = |rtmr| self.0.iter().filter(move |record| record.rtmr == rtmr).map(|record| record.digest);
        [0, 1, 2, 3].map(|rtmr| Digest384::replay(of(rtmr)).0)
    }

    /// As the kernel shows it, with padding.
    pub fn to_bytes(&self) -> Vec<u8> {
        let word = |value: usize| u32::try_from(value).unwrap().to_le_bytes();
        let header = [&b"Spec ID Event03\0"[..], &[0, 0, 0, 0, 0, 2, 0, 2], &word(1), &SHA384, &[48, 0, 0]].concat();
        let mut log = [&word(1)[..], &EV_NO_ACTION.to_le_bytes(), &[0; 20], &word(header.len()), &header].concat();
        for Record { rtmr, kind, digest, data } in &self.0 {
            let fields =
                [&word(rtmr + 1)[..], &kind.to_le_bytes(), &word(1), &SHA384, &digest.0, &word(data.len()), data];
            log.extend(fields.concat());
        }
        log.extend([0xff; 64]);
        log
    }
}
