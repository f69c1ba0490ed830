# Two Cairn nodes. docs/platforms.md has the steps around this file. It passes `tofu validate`, and was never applied.

variable "group" {}
variable "location" {}
variable "subnet" {}
variable "storage_account_id" {}
variable "vhd_url" {}
variable "ssh_key" {}

provider "azurerm" {
  features {}
}

resource "azurerm_shared_image_gallery" "cairn" {
  name                = "cairn"
  resource_group_name = var.group
  location            = var.location
}

resource "azurerm_shared_image" "cairn" {
  name                      = "cairn"
  gallery_name              = azurerm_shared_image_gallery.cairn.name
  resource_group_name       = var.group
  location                  = var.location
  os_type                   = "Linux"
  hyper_v_generation        = "V2"
  confidential_vm_supported = true
  identifier {
    publisher = "cairn"
    offer     = "cairn"
    sku       = "node"
  }
}

resource "azurerm_shared_image_version" "cairn" {
  name                = "1.0.0"
  gallery_name        = azurerm_shared_image_gallery.cairn.name
  image_name          = azurerm_shared_image.cairn.name
  resource_group_name = var.group
  location            = var.location
  blob_uri            = var.vhd_url
  storage_account_id  = var.storage_account_id
  target_region {
    name                   = var.location
    regional_replica_count = 1
  }
}

resource "azurerm_linux_virtual_machine_scale_set" "nodes" {
  name                         = "cairn"
  resource_group_name          = var.group
  location                     = var.location
  sku                          = "Standard_DC2as_v5"
  instances                    = 2
  overprovision                = false
  source_image_id              = azurerm_shared_image_version.cairn.id
  user_data                    = filebase64("node.toml")
  vtpm_enabled                 = true
  secure_boot_enabled          = false
  provision_vm_agent           = false
  extension_operations_enabled = false
  admin_username               = "unused"
  admin_ssh_key {
    username   = "unused"
    public_key = var.ssh_key
  }
  os_disk {
    caching                  = "ReadOnly"
    storage_account_type     = "Premium_LRS"
    security_encryption_type = "VMGuestStateOnly"
  }
  data_disk {
    lun                  = 0 # marks the state disk
    disk_size_gb         = 50
    caching              = "None"
    storage_account_type = "Premium_LRS"
  }
  network_interface {
    name    = "underlay"
    primary = true
    ip_configuration {
      name      = "underlay"
      primary   = true
      subnet_id = var.subnet
    }
  }
}
