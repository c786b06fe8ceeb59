# A stand-in for OpenWrt's build system, with just what the package's Makefile uses. It compiles nothing.
INCLUDE_DIR := $(TOPDIR)/include
INSTALL_DIR := install -d
INSTALL_BIN := install -m 755
INSTALL_DATA := install -m 644
CP := cp -r
