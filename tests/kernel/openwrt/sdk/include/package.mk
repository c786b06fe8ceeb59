define BuildPackage
$(eval $(Package/$(1)))
export PRERM = $$(Package/$(1)/prerm)
install:
	$(call Package/$(1)/install,$(ROOT))
	printf '%s\n' "$$$$PRERM" >$(ROOT)/prerm
	@echo $(PKG_VERSION) $$(DEPENDS)
endef
