# Two Cairn nodes. docs/platforms.md has the steps around this file. It passes `tofu validate`, and was never applied.

variable "bucket" {}
variable "operator_cidr" {}

resource "google_compute_image" "cairn" {
  name = "cairn"
  raw_disk { source = "https://storage.googleapis.com/${var.bucket}/cairn.tar.gz" }
  dynamic "guest_os_features" {
    for_each = ["UEFI_COMPATIBLE", "GVNIC", "SEV_SNP_CAPABLE", "TDX_CAPABLE"]
    content { type = guest_os_features.value }
  }
}

resource "google_compute_firewall" "nodes" {
  name          = "cairn"
  network       = "default"
  target_tags   = ["cairn"]
  source_tags   = ["cairn"]
  source_ranges = [var.operator_cidr]
  allow {
    protocol = "tcp"
    ports    = [9000, 6443]
  }
  allow {
    protocol = "udp"
    ports    = [51820]
  }
}

resource "google_compute_disk" "state" {
  count = 2
  name  = "cairn-state-${count.index}"
  type  = "pd-balanced"
  size  = 50
}

resource "google_compute_instance" "node" {
  count        = 2
  name         = "cairn-${count.index}"
  machine_type = "c3-standard-4"
  tags         = ["cairn"]
  metadata     = { user-data = file("node.toml") }
  confidential_instance_config { confidential_instance_type = "TDX" }
  scheduling { on_host_maintenance = "TERMINATE" }
  shielded_instance_config {
    enable_secure_boot = false
    enable_vtpm        = true
  }
  boot_disk {
    initialize_params {
      image = google_compute_image.cairn.id
      type  = "pd-balanced"
      size  = 10
    }
  }
  attached_disk {
    source      = google_compute_disk.state[count.index].id
    device_name = "cairn-state" # marks the state disk
  }
  network_interface {
    network  = "default"
    nic_type = "GVNIC"
    access_config {}
  }
}

output "addresses" { value = google_compute_instance.node[*].network_interface[0].access_config[0].nat_ip }
