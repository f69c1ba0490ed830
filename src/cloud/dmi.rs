//! Which cloud a machine is in, by what its firmware says. No address is probed.

use std::path::Path;

use anyhow::Result;
use cairn_model::Cloud;
use cairn_os::files;

const FOLDER: &str = "sys/class/dmi/id";
const MAX_BYTES: usize = 4096;
const SIGNS: [(Cloud, &str, &str); 4] = [
    (Cloud::Aws, "sys_vendor", "Amazon EC2"),
    // For metal instances, whose system vendor may be the board's maker.
    (Cloud::Aws, "bios_vendor", "Amazon EC2"),
    // The vendor, Google, also makes laptops.
    (Cloud::Gcp, "product_name", "Google Compute Engine"),
    // Vendor and product are those of any Hyper-V.
    (Cloud::Azure, "chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77"),
];

pub fn recognise(root: &Path) -> Result<Option<Cloud>> {
    for (cloud, file, sign) in SIGNS {
        let text = files::read_optional(&root.join(FOLDER).join(file), MAX_BYTES)?;
        if text.is_some_and(|text| text.trim_ascii() == sign.as_bytes()) {
            return Ok(Some(cloud));
        }
    }
    Ok(None)
}
