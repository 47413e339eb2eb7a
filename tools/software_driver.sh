#!/bin/sh
# Install Mesa's Vulkan driver for the CPU, and print the settings under which WebGPU runs on it:
#
#     eval "$(tools/software_driver.sh FOLDER)"
#
# Needs Linux and micromamba. The driver comes from conda-forge, as Debian 12's is too old.
set -eu
mkdir -p "$1/only_loader"
folder=$(cd "$1" && pwd)

if [ ! -e "$folder/mesa/lib/libvulkan_lvp.so" ]; then
    micromamba create --yes --quiet --prefix "$folder/mesa" --override-channels \
        --channel conda-forge "mesa-lavapipe>=26" libvulkan-loader >&2
fi
# The other libraries of that prefix must not hide the system's own.
ln -sf "$folder/mesa/lib/libvulkan.so.1" "$folder/only_loader/"
driver=$(ls "$folder"/mesa/share/vulkan/icd.d/lvp_icd*.json)

echo "export VK_DRIVER_FILES='$driver' ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1"
echo "export LD_LIBRARY_PATH='$folder/only_loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}'"
# With wider vectors the driver has subgroups, and gets the faulty shader for flash attention.
echo "export LP_NATIVE_VECTOR_WIDTH=64 FAULTY_VULKAN_DRIVER='$driver'"
