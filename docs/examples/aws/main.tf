# Two Cairn nodes. docs/platforms.md has the steps around this file. It passes `tofu validate`, and was never applied.

variable "snapshot" {}
variable "subnet" {}
variable "operator_cidr" {}

data "aws_subnet" "nodes" { id = var.subnet }

resource "aws_ami" "cairn" {
  name                = "cairn-${var.snapshot}"
  virtualization_type = "hvm"
  boot_mode           = "uefi"
  tpm_support         = "v2.0"
  imds_support        = "v2.0"
  ena_support         = true
  root_device_name    = "/dev/xvda"
  ebs_block_device {
    device_name = "/dev/xvda"
    snapshot_id = var.snapshot
  }
}

resource "aws_security_group" "nodes" {
  vpc_id = data.aws_subnet.nodes.vpc_id
  dynamic "ingress" {
    for_each = { 9000 = "tcp", 6443 = "tcp", 51820 = "udp" }
    content {
      from_port   = ingress.key
      to_port     = ingress.key
      protocol    = ingress.value
      self        = true
      cidr_blocks = [var.operator_cidr]
    }
  }
  egress {
    from_port   = 0
    to_port     = 0
    protocol    = "-1"
    cidr_blocks = ["0.0.0.0/0"]
  }
}

resource "aws_instance" "node" {
  count                       = 2
  ami                         = aws_ami.cairn.id
  instance_type               = "m6a.large"
  subnet_id                   = var.subnet
  vpc_security_group_ids      = [aws_security_group.nodes.id]
  associate_public_ip_address = true
  user_data                   = file("node.toml")
  cpu_options { amd_sev_snp = "enabled" } # only in some regions
  ebs_block_device {
    device_name = "/dev/sdf" # marks the state disk
    volume_size = 50
    volume_type = "gp3"
  }
}

output "addresses" { value = aws_instance.node[*].public_ip }
