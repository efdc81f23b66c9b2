#!/usr/bin/env bash
# Runs a command in this folder, in a virtual machine that has soft-RoCE and no way out. The machine
# boots Debian's kernel, and sees this one's files through a layer that it alone can change.
set -euo pipefail
work=$PWD/build/rdma
modules=(virtio_pci 9pnet_virtio 9p overlay dummy crc32_generic rdma_rxe rdma_ucm)
packages=(qemu-system-x86 busybox-static cpio kmod iproute2 libfabric1 ibverbs-providers)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  echo "This needs Debian on x86-64, and: apt-get install ${packages[*]}" >&2
  exit 1
fi

if [ ! -d "$work/kernel" ]; then  # Debian's cloud kernel has no soft-RoCE.
  rm -rf "$work" && mkdir -p "$work"
  (cd "$work" && apt-get download "$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $2}')")
  dpkg -x "$work"/*.deb "$work/unpacked"
  [ -e "$work/unpacked/lib" ] || ln -s usr/lib "$work/unpacked/lib"
  /sbin/depmod -b "$work/unpacked" "$(ls "$work/unpacked/lib/modules")"
  mv "$work/unpacked" "$work/kernel"
fi

root=$work/initramfs
rm -rf "$root" && mkdir -p "$root"/{host,layer,new}
cp /bin/busybox "$root"
/sbin/modprobe -d "$work/kernel" -S "$(ls "$work/kernel/lib/modules")" -C /dev/null \
  --show-depends -a "${modules[@]}" | awk '$1 == "insmod" && !seen[$2]++ {print $2}' >"$work/modules"
xargs cp -t "$root" <"$work/modules"

cat >"$root/init" <<END
#!/busybox sh
set -e
for module in $(xargs -n 1 basename <"$work/modules" | xargs); do /busybox insmod /\$module; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs layer /layer
/busybox mkdir /layer/upper /layer/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new
/busybox cp /busybox /job /new
exec /busybox switch_root /new /bin/bash /job
END
cat >"$root/job" <<END
(
  set -e
  export PATH=/usr/sbin:/usr/bin HOME=$(printf %q "$HOME") TEST_PATIENCE=1200 TEST_NEEDS_RDMA=1
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mount -t devtmpfs dev /dev
  mkdir /dev/shm
  ip link set lo up
  ip link add roce0 up type dummy
  ip address add 10.78.0.1/24 dev roce0
  rdma link add rxe0 type rxe netdev roce0
  cd $(printf %q "$PWD")
  $(printf '%q ' "$@")
) 2>&1 | cat
echo "The command's status was \${PIPESTATUS[0]}."
/busybox poweroff -f
END
chmod +x "$root/init"
(cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initrd"

timeout --foreground 3600 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 8G -nic none \
  -display none -serial stdio -no-reboot -kernel "$work"/kernel/boot/vmlinuz-* \
  -initrd "$work/initrd" -append 'console=ttyS0 quiet panic=-1' \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  </dev/null | tee "$work/log"
grep -q "^The command's status was 0\." "$work/log"
