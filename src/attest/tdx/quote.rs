//! Quotes of versions 4 and 5, as Intel's DCAP library lays them out.

use cairn_model::Digest;
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde::Serialize;
use x509_parser::asn1_rs::Any;
use x509_parser::prelude::X509Certificate;

use crate::pki::{Chain, certificate, common_name, der_value, der_values, extension, to_pem};
use crate::reader::Reader;
use crate::{Bytes, Measurement, Refusal, refusal, refuse};

const ECDSA_P256: u16 = 2;
const TEE_TDX: u32 = 0x81;
/// The type and size of each body: TDX 1.0, 1.5, and 1.5 extended. Each starts with the one before.
const BODIES: [(u16, usize); 3] = [(2, 584), (3, 648), (4, 885)];
/// Types of certification data.
const PCK_CHAIN: u16 = 5;
const ENCLAVE_REPORT: u16 = 6;
const ENCLAVE_REPORT_BYTES: usize = 384;
/// Bits of a TD's attributes. Each of the lowest eight, such as debugging or profiling, opens it to the host.
const UNDER_DEBUG: u64 = 0xff;
const SERVICE_TD: u64 = 1 << 17;
const SEPT_VE_DISABLE: u64 = 1 << 28;
const MIGRATABLE: u64 = 1 << 29;
/// Intel's extension of a PCK certificate, and the start of the OID of each of its fields.
const SGX: &str = "1.2.840.113741.1.13.1";

/// A quote that is only parsed.
pub(crate) struct Quote<'a> {
    pub report: Report,
    /// Of the SGX enclave that signs quotes.
    pub enclave_report: &'a [u8],
    pub pck_chain: Vec<Vec<u8>>,
    signed: &'a [u8],
    signature: &'a [u8],
    key: &'a [u8],
    enclave_signature: &'a [u8],
    authentication: &'a [u8],
}

/// What the TDX module says about a guest.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The quote's.
    pub(crate) version: u16,
    pub(crate) tee_tcb_svn: Bytes<16>,
    pub(crate) mr_seam: Measurement,
    pub(crate) mr_signer_seam: Measurement,
    pub(crate) seam_attributes: Bytes<8>,
    pub(crate) td_attributes: Bytes<8>,
    pub(crate) debug: bool,
    pub(crate) sept_ve_disable: bool,
    /// Migratable, or bound to a service TD.
    pub(crate) migratable: bool,
    pub(crate) xfam: Bytes<8>,
    /// Of the guest's memory at launch.
    pub mr_td: Measurement,
    /// What the host gave the guest at launch.
    pub mr_config_id: Measurement,
    pub(crate) mr_owner: Measurement,
    pub(crate) mr_owner_config: Measurement,
    /// The registers that the firmware and the guest extend.
    #[serde(serialize_with = "by_name")]
    pub rtmrs: [Measurement; 4],
    /// What the guest asked to have signed.
    pub report_data: Bytes<64>,
    /// From TDX 1.5: the module's levels after an update, where `tee_tcb_svn` has those at launch.
    pub(crate) tee_tcb_svn2: Option<Bytes<16>>,
    pub(crate) mr_servicetd: Option<Measurement>,
}

/// What a quote's PCK certificate says about its platform.
pub(crate) struct Platform {
    /// Names the platform in all its certificates.
    pub ppid: Bytes<16>,
    /// The kind of platform, by which collateral is published.
    pub fmspc: Bytes<6>,
    pub pce_id: Bytes<2>,
    pub pce_svn: u16,
    pub components: [u8; 16],
}

impl<'a> Quote<'a> {
    /// Bytes after the quote are ignored.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(bytes, "the TDX quote");
        let (version, key_type, tee) = (reader.le16()?, reader.le16()?, reader.le32()?);
        if !matches!((version, key_type, tee), (4 | 5, ECDSA_P256, TEE_TDX)) {
            refuse!(Unsupported, "this is not a TDX quote of version 4 or 5 with a P-256 key");
        }
        let _vendor_and_user_data = reader.take(40)?;
        let (kind, body) = match version {
            4 => (BODIES[0].0, reader.take(BODIES[0].1)?),
            _ => (reader.le16()?, reader.le32_sized()?),
        };
        if !BODIES.contains(&(kind, body.len())) {
            refuse!(Unsupported, "the TDX quote has a body of the unknown type {kind}, with {} bytes", body.len());
        }
        let signed = &bytes[..bytes.len() - reader.rest().len()];

        let mut reader = Reader::new(reader.le32_sized()?, "the TDX quote's signature");
        let (signature, key) = (reader.take(64)?, reader.take(64)?);
        let mut reader = Reader::new(certification(reader, ENCLAVE_REPORT)?, "the quoting enclave's report");
        let (enclave_report, enclave_signature) = (reader.take(ENCLAVE_REPORT_BYTES)?, reader.take(64)?);
        let length = reader.le16()?;
        let authentication = reader.take(length.into())?;
        let Some(pck_chain) = pck_chain(certification(reader, PCK_CHAIN)?) else {
            refuse!(MalformedEvidence, "the TDX quote's PCK certificates are malformed");
        };
        let report = Report::parse(version, body)?;
        Ok(Self { report, pck_chain, signed, signature, key, enclave_report, enclave_signature, authentication })
    }

    /// The platform's key signs the enclave's report, which names the key that signs the quote.
    pub fn check_signatures(&self, pck: &Chain) -> Result<(), Refusal> {
        if !pck.signed(&ECDSA_P256_SHA256_FIXED, self.enclave_report, self.enclave_signature) {
            refuse!(BadSignature, "the signature of the quoting enclave's report is not the PCK certificate's");
        }
        let report_data = [Digest::of([self.key, self.authentication].concat()).0, [0; 32]].concat();
        // REPORTDATA is the report's last 64 bytes.
        if !self.enclave_report.ends_with(&report_data) {
            refuse!(BadSignature, "the quoting enclave's report does not name the quote's key");
        }
        let uncompressed = [&[4], self.key].concat();
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, uncompressed)
            .verify(self.signed, self.signature)
            .map_err(|_| refusal!(BadSignature, "the TDX quote's signature is not its key's"))
    }

    /// The platform in the PCK certificate, and the name of that certificate's issuer, unverified.
    pub fn claimed_platform(&self) -> Result<(Platform, String), Refusal> {
        let Some(pck) = self.pck_chain.first().and_then(|der| certificate(der)) else {
            refuse!(MalformedEvidence, "the PCK certificate is malformed");
        };
        Ok((Platform::of(&pck)?, common_name(pck.issuer()).into()))
    }
}

/// Reads the certification data with which a part of the quote ends.
fn certification<'a>(mut reader: Reader<'a>, wanted: u16) -> Result<&'a [u8], Refusal> {
    let (kind, data) = (reader.le16()?, reader.le32_sized()?);
    if kind != wanted {
        refuse!(
            Unsupported,
            "the TDX quote has certification data of type {kind}, not {wanted}; it must hold the PCK chain"
        );
    }
    reader.finish()?;
    Ok(data)
}

/// The DER of each certificate. Intel writes PEM with lines of 64 characters, and may end it with a NUL.
fn pck_chain(text: &[u8]) -> Option<Vec<Vec<u8>>> {
    let text = text.strip_suffix(&[0]).unwrap_or(text);
    let chain: Vec<_> = pem::parse_many(text).ok()?.into_iter().map(pem::Pem::into_contents).collect();
    let written: String = chain.iter().map(|der| to_pem(der)).collect();
    (written.as_bytes() == text).then_some(chain)
}

impl Report {
    fn parse(version: u16, body: &[u8]) -> Result<Self, Refusal> {
        let body = Reader::new(body, "the TDX quote's body");
        let attributes = body.at(120).le64()?;
        let mr_servicetd = body.at(600).bytes().ok();
        Ok(Self {
            version,
            tee_tcb_svn: body.at(0).bytes()?,
            mr_seam: body.at(16).bytes()?,
            mr_signer_seam: body.at(64).bytes()?,
            seam_attributes: body.at(112).bytes()?,
            td_attributes: Bytes(attributes.to_le_bytes()),
            debug: attributes & UNDER_DEBUG != 0,
            sept_ve_disable: attributes & SEPT_VE_DISABLE != 0,
            migratable: attributes & (MIGRATABLE | SERVICE_TD) != 0 || mr_servicetd.is_some_and(|td| td != Bytes::ZERO),
            xfam: body.at(128).bytes()?,
            mr_td: body.at(136).bytes()?,
            mr_config_id: body.at(184).bytes()?,
            mr_owner: body.at(232).bytes()?,
            mr_owner_config: body.at(280).bytes()?,
            rtmrs: [body.at(328).bytes()?, body.at(376).bytes()?, body.at(424).bytes()?, body.at(472).bytes()?],
            report_data: body.at(520).bytes()?,
            tee_tcb_svn2: body.at(584).bytes().ok(),
            mr_servicetd,
        })
    }
}

impl Platform {
    pub fn of(pck: &X509Certificate) -> Result<Self, Refusal> {
        Self::read(pck).ok_or_else(|| refusal!(MalformedEvidence, "the PCK certificate does not describe a platform"))
    }

    fn read(pck: &X509Certificate) -> Option<Self> {
        let fields = der_value(extension(pck, SGX)?)?;
        let tcb = field(&fields, "2")?;
        let mut components = [0; 16];
        for (number, svn) in (1..).zip(&mut components) {
            *svn = field(&tcb, &format!("2.{number}"))?.as_u8().ok()?;
        }
        Some(Self {
            ppid: Bytes(field(&fields, "1")?.data.try_into().ok()?),
            fmspc: Bytes(field(&fields, "4")?.data.try_into().ok()?),
            pce_id: Bytes(field(&fields, "3")?.data.try_into().ok()?),
            pce_svn: field(&tcb, "2.17")?.as_u16().ok()?,
            components,
        })
    }
}

/// Looks in a sequence of pairs, each an OID and a value.
fn field<'a>(pairs: &Any<'a>, arc: &str) -> Option<Any<'a>> {
    let wanted = format!("{SGX}.{arc}");
    der_values(pairs.data)?.into_iter().find_map(|pair| {
        let [oid, value] = <[_; 2]>::try_from(der_values(pair.data)?).ok()?;
        (oid.as_oid().ok()?.to_id_string() == wanted).then_some(value)
    })
}

fn by_name<S: serde::Serializer>(rtmrs: &[Measurement; 4], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map((0..).zip(rtmrs).map(|(number, value)| (format!("rtmr{number}"), value)))
}
