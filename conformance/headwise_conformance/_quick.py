QUICK = ()
