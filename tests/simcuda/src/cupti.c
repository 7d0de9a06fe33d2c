/* The real CUPTI cannot work with this driver, and newer versions crash on it. So its calls fail here, and
 * torch.profiler records only the host. */
#define UNKNOWN_ERROR 999

#define FAILS(name) \
    int name(void) { return UNKNOWN_ERROR; }

int cuptiGetResultString(int result, const char **text) {
    *text = "not supported by simcuda";
    return 0;
}

FAILS(cuptiActivityDisable)
FAILS(cuptiActivityEnable)
FAILS(cuptiActivityEnableCudaEventDeviceTimestamps)
FAILS(cuptiActivityEnableDriverApi)
FAILS(cuptiActivityEnableRuntimeApi)
FAILS(cuptiActivityFlushAll)
FAILS(cuptiActivityPopExternalCorrelationId)
FAILS(cuptiActivityPushExternalCorrelationId)
FAILS(cuptiActivityRegisterCallbacks)
FAILS(cuptiActivityRegisterTimestampCallback)
FAILS(cuptiActivitySetAttribute)
FAILS(cuptiEnableCallback)
FAILS(cuptiEnableDomain)
FAILS(cuptiFinalize)
FAILS(cuptiGetVersion)
FAILS(cuptiSubscribe)
FAILS(cuptiUnsubscribe)
